"""`mosopi train`, and the commands that read its run directory."""

import json
import shlex

import pytest
from commands import (
    TARGET_TRACKING_ENV,
    build_train_argv,
    read_directory,
    read_metrics,
    start_process,
    wait_for_exit,
)
from probes import TargetTrackingEnv

import mosopi_jax as mosopi
from mosopi_jax.cli import main
from mosopi_jax.config.overrides import iterate_fields
from mosopi_jax.runs import sweep


@pytest.fixture(autouse=True)
def use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    """The directory of a completed sweep. Its name contains Rich markup, to test escaping."""
    run_directory = tmp_path_factory.mktemp("cli") / "[bold]run"
    flags = "--seed 7 --seeds 2 --sweep final_pace=1,0".split()
    assert main(build_train_argv("ppo", run_directory, *flags)) == 0
    return run_directory


@pytest.fixture
def capture_sweep_config(monkeypatch):
    """Return a function that runs `mosopi train` until compilation, and returns the config."""

    class ConfigCapturedError(Exception):
        pass

    def raise_config(config, *_, **__):
        raise ConfigCapturedError(config)

    def capture(*argv):
        with pytest.raises(ConfigCapturedError) as raised:
            main(["train", *map(str, argv)])
        return raised.value.args[0]

    monkeypatch.setattr(sweep, "_run_sweep", raise_config)
    return capture


def test_train_writes_run_directory_and_prints_valid_eval_command(tmp_path):
    argv = shlex.split("train moppo --env halfcheetah-v5 --steps 0.5k --episode-length 20")
    stdout, stderr = wait_for_exit(start_process(*argv, cwd=tmp_path))
    [run_directory] = (tmp_path / "runs").iterdir()
    assert stderr == ""
    assert "\x1b" not in stdout
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    assert {"config.json", "metrics.jsonl", "checkpoints"} <= {
        path.name for path in run_directory.iterdir()
    }
    assert read_metrics(run_directory)[-1]["step"] == 512
    assert {"run", "eval_return", "value_estimate"} <= read_metrics(run_directory)[-1].keys()
    assert "Final return" in stdout
    assert stdout.splitlines()[-1].startswith("Next: mosopi eval runs/")
    assert main(shlex.split(stdout.splitlines()[-1])[2:]) == 0


def test_eval_json_matches_final_training_metrics_for_each_run(sweep_directory, capsys):
    original_files = read_directory(sweep_directory)
    assert main(["eval", str(sweep_directory), "--episodes", "1e2", "--JSON"]) == 0
    reports = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(report["run"], report["seed"]) for report in reports] == [
        (0, 7),
        (1, 8),
        (2, 7),
        (3, 8),
    ]
    for report, row in zip(reports, read_metrics(sweep_directory)[-4:], strict=True):
        assert report["mean_return"] == pytest.approx(row["eval_return"], abs=0.15)
    assert read_directory(sweep_directory) == original_files


def test_resume_prints_ranking_when_sweep_is_complete(sweep_directory, capsys):
    assert main(["resume", str(sweep_directory)]) == 0
    stdout = capsys.readouterr().out
    assert all(text in stdout for text in ("95% interval", "final_pace=1.0", str(sweep_directory)))


def test_stored_config_reproduces_metrics(sweep_directory):
    assert main(["train", "--config", str(sweep_directory / "config.json"), "--out", "again"]) == 0
    assert read_metrics("again") == read_metrics(sweep_directory)


def test_flags_override_stored_config(sweep_directory, capture_sweep_config):
    sweep_config = capture_sweep_config(
        "--config", sweep_directory, "--steps", "5k", "--final-pace", "0.5", "--seed", "1"
    )
    assert (sweep_config.steps, sweep_config.horizon, sweep_config.algorithm.final_pace) == (
        5000,
        5000,
        0.5,
    )
    assert [vars(run) for run in sweep_config.runs] == [
        {"seed": seed, "overrides": {}} for seed in (1, 2)
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_file_is_parsed_in_any_unicode_encoding(encoding, tmp_path, capture_sweep_config):
    config = {
        "Preset": "PPO",
        "env": TARGET_TRACKING_ENV,
        "steps": 1e4,
        "eval-every": "2k",
        "seeds": 2,
    }
    config |= {"greedy": {"epsilon": "0.1", "epochs": None}, "evaluation.m": 2}
    config |= {"sweep": {"gamma": [0.5, 0.6]}, "init-from": None}
    text = json.dumps(config, indent=1).replace("\n", "\r\n")
    (tmp_path / "short.json").write_bytes(text.encode(encoding))
    sweep_config = capture_sweep_config("--config", "short.json", "--evaluation.m", "3")
    overrides = {"greedy.epsilon": 0.1, "evaluation.m": 3}
    assert sweep_config.algorithm == mosopi.configure(
        mosopi.presets.ppo(TargetTrackingEnv()), overrides
    )
    assert (sweep_config.steps, sweep_config.eval_every, len(sweep_config.runs)) == (
        10_000,
        2000,
        4,
    )


def test_flags_are_parsed_in_any_spelling_and_order(capture_sweep_config):
    flags = "--greedy.rate=.3 --Greedy Mixture --greedy.safe --num_envs 8 --temperature.target -2"
    sweep_config = capture_sweep_config(
        *flags.split(), "MoPPO", "--ENV", TARGET_TRACKING_ENV, "--sweep", "gamma=0.5,", "0.6"
    )
    assert (sweep_config.algorithm.greedy.rate, sweep_config.algorithm.greedy.safe) == (0.3, True)
    assert (sweep_config.algorithm.num_envs, sweep_config.algorithm.temperature.target) == (8, -2)
    assert [run.overrides for run in sweep_config.runs] == [{"gamma": 0.5}, {"gamma": 0.6}]


def test_help_lists_every_field_of_selected_components(capsys):
    argv = ["train", "ppo", "--env", TARGET_TRACKING_ENV, "--greedy", "kronecker", "--help"]
    assert main(argv) == 0
    stdout = capsys.readouterr().out
    algo = mosopi.configure(mosopi.presets.ppo(TargetTrackingEnv()), {"greedy": "kronecker"})
    for path, _, _ in iterate_fields(algo):
        assert f"--{path.replace('_', '-')} " in stdout


def test_listings_include_presets_environments_and_commands(capsys):
    assert main(["presets"]) == main(["envs"]) == main(["--help"]) == 0
    names = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line}
    assert {"moppo", "ampi", "Hopper-v5", "FrozenLake-v1", "resume"} <= names


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "did you mean 'train'"),
        ("train mopo --env Hopper-v5", "did you mean 'moppo'"),
        ("train moppo --env Hoper-v5", "did you mean 'Hopper-v5'"),
        ("train moppo", "--env"),
        ("train --env ENV", "PRESET"),
        ("train moppo --env ENV --step 100", "did you mean 'steps'"),
        ("train moppo --env ENV --greedy.epsilom 1", "did you mean 'greedy.epsilon'"),
        ("train moppo --env ENV --m 2", "did you mean 'evaluation.m'"),
        ("train moppo --env ENV --xyzzy 1", "'xyzzy'; see `mosopi train --help`\n"),
        ("train moppo --env ENV --greedy.lr 1", "use greedy.learning_rate"),
        ("train moppo --env ENV --sweep lr=1e-3,1e-4", "use greedy.learning_rate"),
        ("train moppo --env ENV --gamma 1.5", "gamma must be"),
        ("train moppo --env ENV --gamma", "gamma must be"),
        ("train moppo --env ENV --steps 0", "steps must be at least 1"),
        ("train moppo --env ENV --steps 100,000", "comma is ambiguous"),
        ("train moppo --env ENV --steps 1e30", "steps must make"),
        ("train moppo --env ENV --steps", "expected one argument"),
        ("train moppo --env ENV --seed -1", "seed must be at least 0"),
        ("train moppo --env ENV --seeds 1e9", "10,000 runs"),
        ("train moppo --env ENV --sweep gamma", "PATH=V1,V2"),
        ("train moppo --env ENV --sweep gamma=0.5,2", "gamma must be"),
        ("train moppo --env ENV --sweep gamma=0.5,.5", "given twice"),
        ("train moppo --env ENV --sweep gamma=0.5 --gamma 0.1", "both set by a flag and swept"),
        ("train moppo --env ENV --source.capacity 2e9", "GB; lower --source.capacity"),
        ("train moppo --env ENV --num-envs 1e8", "GB; lower"),
        ("train moppo --env ENV --critic v", "V critic cannot learn from replay"),
        ("train dqn --env ENV", "needs discrete actions"),
        ("train --config missing.json", "cannot read --config"),
        ("train moppo --env ENV --distributed here --out x", "HOST:PORT,COUNT,INDEX"),
        ("eval nowhere", "not a run directory"),
        ("eval nowhere --episode 3", "did you mean '--episodes'"),
        ("eval nowhere --xyzzy", "'--xyzzy'; see `mosopi eval --help`\n"),
        ("resume nowhere", "not a run directory"),
    ],
)
def test_invalid_command_exits_with_status_2_before_compiling(
    command, message, capsys, tmp_path, compiled
):
    argv = [TARGET_TRACKING_ENV if argument == "ENV" else argument for argument in command.split()]
    assert main(argv) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
    assert not {"jit(_init_runs)", "jit(_train_runs)"} & set(compiled)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"preset": "ppo",}', "line 1"),
        ("[1]", "must hold an object"),
        ('{"gamma": 0.5, "Gamma": 0.6}', "given twice"),
        ('{"format_version": 7}', "format_version 7"),
        ('{"preset": "ppo", "env": "Hopper-v5", "sweep": {"gamma": 0.5}}', "list of values"),
        ('{"preset": "ppo", "env": "Hopper-v5", "stpes": 5}', "did you mean 'steps'"),
        ('{"preset": "ppo", "env": "Hopper-v5", "Clip-Range": 0.1}', "use greedy.epsilon"),
    ],
)
def test_invalid_config_file_exits_with_status_2(text, message, tmp_path, capsys):
    (tmp_path / "bad.json").write_text(text)
    assert main(["train", "--config", "bad.json"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("out", [".", "notes.txt", "notes.txt/run"])
def test_train_preserves_existing_files_when_out_is_in_use(out, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("notes")
    assert main(build_train_argv("ppo", out)) == 2
    assert out in capsys.readouterr().err
    assert read_directory(tmp_path) == {tmp_path / "notes.txt": b"notes"}


def test_train_fails_when_all_runs_diverge():
    with pytest.raises(SystemExit, match="diverged"):
        main(build_train_argv("ppo", "out", "--seeds", "4", "--evaluation.learning_rate", "1e30"))
