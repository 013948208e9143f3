"""`sweep` and `resume`: results, batching, divergence, checkpoints and validation."""

import dataclasses
import errno
import json
import shutil

import jax
import numpy as np
import pytest
from commands import TARGET_TRACKING_ENV, read_checkpoint, read_directory, read_metrics
from probes import TargetTrackingEnv, assert_trees_close, make_small_algorithm
from scipy import stats

import mosopi_jax as mosopi
from mosopi_jax.runs.execution import memory
from mosopi_jax.runs.storage.checkpoints import CheckpointStore
from mosopi_jax.runs.storage.directory import RunDirectory
from mosopi_jax.runs.sweep import _get_default_eval_interval

ENV = mosopi.make(TARGET_TRACKING_ENV)
ALGO = make_small_algorithm("moppo", ENV)
STEPS = 1600
GRID = {"evaluation.m": [1, 5], "gamma": [0.3, 0.5]}


def run_sweep(algo=ALGO, env=ENV, **options):
    return mosopi.sweep(algo, env, **{"steps": STEPS, "progress": False} | options)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return run_sweep(out=tmp_path_factory.mktemp("run"), checkpoint_every=640)


@pytest.fixture(scope="module")
def grid_result(tmp_path_factory):
    return run_sweep(out=tmp_path_factory.mktemp("sweep"), seeds=2, grid=GRID)


@pytest.fixture
def run_directory(uninterrupted, tmp_path):
    return shutil.copytree(uninterrupted.out, tmp_path / "moved [here] 100% #é?")


def get_metric_values(run):
    return [{name: row[name] for name in row.keys() - {"run", "seconds"}} for row in run.metrics]


def test_single_run_matches_train_with_same_seed(uninterrupted):
    state, _ = mosopi.train(ALGO, ENV, jax.random.key(0), steps=STEPS)
    assert_trees_close(uninterrupted.runs[0].policy, state.policy, 1e-3)
    assert_trees_close(mosopi.load_policy(uninterrupted.out), uninterrupted.runs[0].policy)
    last_row = read_metrics(uninterrupted.out)[-1]
    assert last_row["step"] == STEPS
    assert last_row["eval_return"] == uninterrupted.runs[0].eval_return > 4.5
    assert last_row["value_estimate"] == pytest.approx(1.8, abs=0.4)


def test_evaluation_does_not_affect_training(uninterrupted):
    result = run_sweep(eval_every=77, eval_episodes=3)
    assert_trees_close(result.runs[0].policy, uninterrupted.runs[0].policy)


def test_sweep_orders_runs_and_stores_each_policy(grid_result):
    labels = [(run.seed, *run.overrides.values()) for run in grid_result.runs]
    assert labels == [(seed, m, gamma) for m in (1, 5) for gamma in (0.3, 0.5) for seed in (0, 1)]
    for run in grid_result.runs:
        assert_trees_close(mosopi.load_policy(grid_result.out, run=run.run), run.policy)


@pytest.mark.slow
def test_run_in_sweep_equals_standalone_run(double_precision):
    for run in run_sweep(steps=320, seeds=2, grid=GRID).runs:
        standalone_run = run_sweep(
            mosopi.configure(ALGO, run.overrides), steps=320, seed=run.seed
        ).runs[0]
        for row, expected_row in zip(
            get_metric_values(run), get_metric_values(standalone_run), strict=True
        ):
            assert row == pytest.approx(expected_row, abs=1e-6)


def test_ranking_is_sorted_and_has_student_t_intervals(grid_result):
    ranking = grid_result.ranking()
    means = [entry.mean for entry in ranking]
    assert means == sorted(means, reverse=True)
    returns = [run.eval_return for run in grid_result.runs if run.overrides == ranking[0].overrides]
    expected = stats.t.interval(0.95, 1, np.mean(returns), stats.sem(returns))
    assert ranking[0].interval == pytest.approx(expected)


@pytest.mark.slow
def test_sweep_over_floats_compiles_once_including_resume(compiled, tmp_path):
    grid = {path: [0.01, 0.02, 0.03, 0.04] for path in ("gamma", "greedy.epsilon", "final_pace")}
    run_sweep(make_small_algorithm("ppo", ENV), grid=grid, steps=96, out=tmp_path)
    result = mosopi.resume(tmp_path, steps=192, progress=False)
    assert len({run.metrics[-1]["kl"] for run in result.runs}) > 32
    assert compiled.count("jit(_train_runs)") == compiled.count("jit(_evaluate)") == 1


def test_diverged_run_is_reported_keeps_finite_policy_and_affects_no_other_run(
    grid_result, tmp_path
):
    configurations = [{"evaluation.m": m, "gamma": gamma} for m in (1, 5) for gamma in (0.3, 0.5)]
    configurations[0]["evaluation.learning_rate"] = 1e30
    result = run_sweep(seeds=2, grid=configurations, out=tmp_path)
    assert [run.diverged for run in result.runs] == [True] * 2 + [False] * 6
    assert [row["run"] for row in read_metrics(tmp_path) if row.get("diverged")] == [0, 1]
    assert result.ranking()[-1].diverged == 2
    assert np.isfinite(mosopi.load_policy(tmp_path, run=0)(np.zeros(3))).all()
    for run, expected_run in zip(result.runs[2:], grid_result.runs[2:], strict=True):
        assert get_metric_values(run) == get_metric_values(expected_run)


def test_last_checkpoint_is_kept_when_single_run_diverges(uninterrupted, run_directory):
    result = mosopi.resume(
        run_directory, steps=2 * STEPS, env=dataclasses.replace(ENV, reward_scale=1e30)
    )
    assert result.runs[0].diverged
    assert_trees_close(read_checkpoint(run_directory), read_checkpoint(uninterrupted.out))


def test_runs_are_batched_by_memory_budget_and_pytree_structure(uninterrupted, tmp_path):
    run_gb = memory.estimate_run_bytes(ALGO, ENV)[0] / 1e9
    result = run_sweep(seeds=2, grid={"gamma": [0.5, 0.6]}, memory_gb=1.5 * run_gb, out=tmp_path)
    assert RunDirectory(tmp_path).read_sweep_config().batches == [[0], [1], [2], [3]]
    assert get_metric_values(result.runs[0]) == get_metric_values(uninterrupted.runs[0])
    assert_trees_close(mosopi.load_policy(tmp_path, run=3), result.runs[3].policy)
    expected_rows = read_metrics(tmp_path)
    mosopi.resume(tmp_path, progress=False)
    assert read_metrics(tmp_path) == expected_rows

    configurations = [
        {},
        {"greedy": "mixture"},
        {"gamma": 0.1},
        {"num_envs": 8},
        {"evaluation.m": 2},
    ]
    algos = [mosopi.configure(ALGO, overrides) for overrides in configurations]
    assert memory.partition_runs(algos, ENV, 10**9) == [[0, 2, 4], [1], [3]]


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [{"source.capacity": 10**6}, {"source.windows": 10**5}])
def test_memory_estimate_covers_xla_memory_analysis(overrides):
    algo = mosopi.configure(ALGO, overrides)
    state = jax.eval_shape(lambda: mosopi.init(algo, ENV, jax.random.key(0), STEPS))
    analysis = mosopi.step.lower(algo, ENV, state).compile().memory_analysis()
    compiled_bytes = (
        analysis.argument_size_in_bytes
        + analysis.output_size_in_bytes
        + analysis.temp_size_in_bytes
    )
    assert 0.9 * compiled_bytes < memory.estimate_run_bytes(algo, ENV)[0] < 4 * compiled_bytes


@pytest.mark.parametrize("corruption", ["flip", "truncate", "remove"])
def test_previous_checkpoint_is_restored_when_latest_is_corrupt(
    uninterrupted, run_directory, corruption, capsys
):
    for item in ("state", "policies"):
        chunk_paths = (run_directory / "checkpoints" / str(STEPS) / item).rglob("[0-9]*")
        largest_chunk = max(chunk_paths, key=lambda path: path.stat().st_size)
        data = bytearray(largest_chunk.read_bytes())
        data[len(data) // 4 :: 50] = bytes(byte ^ 1 for byte in data[len(data) // 4 :: 50])
        largest_chunk.write_bytes(data if corruption == "flip" else b"")
        if corruption == "remove":
            largest_chunk.unlink()
    with pytest.warns(UserWarning, match="Falling back to the one at step 1,280"):
        mosopi.load_policy(run_directory)
    mosopi.resume(run_directory)
    assert "Falling back to the one at step 1,280" in capsys.readouterr().out
    assert read_metrics(run_directory) == read_metrics(uninterrupted.out)
    assert_trees_close(read_checkpoint(run_directory), read_checkpoint(uninterrupted.out))


@pytest.mark.parametrize("change", ["added", "removed"])
def test_resume_succeeds_when_logged_metrics_differ_from_checkpoint(
    uninterrupted, run_directory, change
):
    shutil.rmtree(run_directory / "checkpoints" / str(STEPS))
    step, (state, policies) = read_checkpoint(run_directory)
    for key in ("metric_sums.kl.total", "metric_sums.kl.count"):
        if change == "added":  # the algorithm logs `kl`, which the checkpoint lacks
            del state[key]
        else:  # the checkpoint has `obsolete`, which the algorithm does not log
            state[key.replace("kl", "obsolete")] = np.ones_like(state[key])
    shutil.rmtree(run_directory / "checkpoints" / str(step))
    store = CheckpointStore(run_directory, 0)
    store.save(step, {}, state=state, policies=policies)
    store.wait_until_saved()
    mosopi.resume(run_directory, progress=False)
    superseded_text = (run_directory / "superseded-metrics.jsonl").read_text()
    assert json.loads(superseded_text.splitlines()[0])["step"] > step  # it did not restart
    assert read_metrics(run_directory) == read_metrics(uninterrupted.out)
    assert_trees_close(read_checkpoint(run_directory), read_checkpoint(uninterrupted.out))


def test_resume_restarts_and_drops_truncated_row_when_checkpoints_are_missing(
    uninterrupted, run_directory
):
    shutil.rmtree(run_directory / "checkpoints")
    metrics_path = run_directory / "metrics.jsonl"
    metrics_path.write_bytes(metrics_path.read_bytes()[:1000])
    mosopi.resume(run_directory, progress=False)
    assert read_metrics(run_directory) == read_metrics(uninterrupted.out)


def test_resume_reevaluates_when_metrics_file_is_missing(uninterrupted, run_directory):
    (run_directory / "metrics.jsonl").unlink()
    assert (
        mosopi.resume(run_directory, progress=False).runs[0].eval_return
        == uninterrupted.runs[0].eval_return
    )


def test_extended_run_equals_uninterrupted_run_within_horizon(uninterrupted, tmp_path):
    run_sweep(steps=STEPS // 2, horizon=STEPS, checkpoint_every=640, out=tmp_path)
    extended = mosopi.resume(tmp_path, steps=STEPS, progress=False)
    assert read_metrics(tmp_path) == read_metrics(uninterrupted.out)
    assert_trees_close(read_checkpoint(tmp_path), read_checkpoint(uninterrupted.out))
    seconds = [row["seconds"] for row in extended.runs[0].metrics]
    assert seconds == sorted(seconds)


def test_extended_run_follows_longer_schedule_past_horizon(tmp_path):
    algo = mosopi.configure(ALGO, {"greedy.learning_rate": 1e-3, "temperature.initial": 0})
    run_sweep(algo, steps=128, out=tmp_path)
    extended = mosopi.resume(tmp_path, steps=STEPS, progress=False).runs[0]
    long_run, short_horizon_run = (
        run_sweep(algo, horizon=horizon).runs[0] for horizon in (STEPS, 128)
    )
    assert (
        5 - extended.eval_return
        < 2 * (5 - long_run.eval_return)
        < 5 - short_horizon_run.eval_return
    )
    later_steps = [
        [row["step"] for row in run.metrics if "eval_return" in row and row["step"] > 128]
        for run in (extended, long_run)
    ]
    assert later_steps[0] == later_steps[1]


def test_best_policy_is_from_evaluation_with_highest_return(uninterrupted, run_directory):
    # With the rewards halved, no later evaluation can reach the same return.
    mosopi.resume(
        run_directory,
        steps=2 * STEPS,
        env=dataclasses.replace(ENV, reward_scale=0.5),
        progress=False,
    )
    best_row = max(
        (row for row in read_metrics(run_directory) if "eval_return" in row),
        key=lambda row: row["eval_return"],
    )
    assert best_row["step"] <= STEPS
    expected_policy = run_sweep(steps=best_row["step"], horizon=STEPS).runs[0].policy
    assert_trees_close(mosopi.load_policy(run_directory, best=True), expected_policy)


def test_step_count_is_exact_beyond_32_bits(run_directory):
    config, store = (
        RunDirectory(run_directory).read_sweep_config(),
        CheckpointStore(run_directory, 0),
    )
    large_step = 2**32
    _, (state, policies) = read_checkpoint(run_directory)
    state["state.iteration"][:] = large_step // 32
    store.save(large_step, {}, state=state, policies=policies)
    store.wait_until_saved()
    assert read_checkpoint(run_directory)[0] == large_step
    RunDirectory(run_directory).write_sweep_config(
        dataclasses.replace(config, steps=large_step + 320)
    )
    last_row = mosopi.resume(run_directory, progress=False).runs[0].metrics[-1]
    assert last_row["step"] == large_step + 320
    assert last_row["eval_return"] > 4.5


def test_last_checkpoint_stays_intact_when_disk_is_full(uninterrupted, run_directory, monkeypatch):
    from orbax.checkpoint._src.path import atomicity

    async def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        for path_class in atomicity.TemporaryPathBase.__subclasses__():
            patch.setattr(path_class, "finalize", raise_disk_full)
        mosopi.resume(run_directory, steps=2 * STEPS, progress=False)
    assert_trees_close(read_checkpoint(run_directory), read_checkpoint(uninterrupted.out))
    assert mosopi.resume(run_directory, progress=False).runs[0].metrics[-1]["step"] == 2 * STEPS


def test_resume_leaves_directory_unchanged_when_validation_fails(run_directory):
    def assert_resume_raises(message, **options):
        expected_contents = read_directory(run_directory)
        with pytest.raises(mosopi.InputError, match=message):
            mosopi.resume(run_directory, progress=False, **options)
        assert read_directory(run_directory) == expected_contents

    with RunDirectory(run_directory).acquire_lock():
        assert_resume_raises("another process is writing")
    assert_resume_raises("the run is at step 1,600", steps=100)
    assert_resume_raises("needs about", memory_gb=1e-6)
    config = json.loads((run_directory / "config.json").read_text())
    (run_directory / "config.json").write_text(json.dumps(config | {"format_version": 99}))
    assert_resume_raises("format_version 99 is unknown")
    config["algorithm"]["num_envs"] = 2
    (run_directory / "config.json").write_text(json.dumps(config))
    assert_resume_raises("does not fit config.json")
    for metadata_path in (run_directory / "checkpoints").rglob("_METADATA"):
        metadata_path.write_bytes(b"")
    assert_resume_raises("every checkpoint is corrupt")
    (run_directory / "config.json").write_text("{")
    assert_resume_raises("config.json is corrupt")


def test_sweep_raises_check_env_error_when_every_simulation_fails():
    with pytest.raises(mosopi.InputError, match="observation is NaN or infinite after reset"):
        run_sweep(env=dataclasses.replace(ENV, failure_probability=1.0))


@pytest.mark.slow
def test_load_policy_works_when_environment_cannot_be_rebuilt(tmp_path):
    result = run_sweep(env=TargetTrackingEnv(), steps=64, out=tmp_path)
    assert_trees_close(mosopi.load_policy(tmp_path), result.runs[0].policy)
    with pytest.raises(mosopi.InputError, match="pass it as `env=`"):
        mosopi.resume(tmp_path)
    with pytest.raises(mosopi.InputError, match="there is no run 1"):
        mosopi.load_policy(tmp_path, run=1)


def test_default_eval_interval_is_longer_when_accelerator_simulates_evaluation(monkeypatch):
    env = mosopi.make("InvertedPendulum-v5", engine="mjx")
    algo = make_small_algorithm("ppo", env, num_envs=2048)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert _get_default_eval_interval(algo, env, 10**7, 1000) == 10**6
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert _get_default_eval_interval(algo, env, 10**7, 1000) == 2048 * 1000
    assert _get_default_eval_interval(algo, env, 10**7, 10) == 10**6  # native, on the host
    assert _get_default_eval_interval(algo, ENV, 10**3, 10) == 100


@pytest.mark.slow
def test_optional_components_sweep_resume_and_export(tmp_path):
    network = mosopi.networks.Residual(width=8, depth=1, weight_norm=True, batch_norm=True)
    overrides = {"policy.network": network, "critic.network": network, "critic.loss": "c51"}
    overrides |= {"exploration": "repeated", "greedy.optimiser": "lion", "schedule": "linear"}
    algo = mosopi.configure(ALGO, overrides | {"greedy.learning_rate": 1e-3})
    options = {"grid": {"evaluation.max_grad_norm": [0.01, 1, "none"]}, "horizon": 640}
    options |= {"progress": False}
    expected = mosopi.sweep(algo, ENV, steps=640, **options)
    mosopi.sweep(algo, ENV, steps=320, out=tmp_path / "run", **options)
    assert json.loads((tmp_path / "run/config.json").read_text())["batches"] == [[0, 1], [2]]
    resumed = mosopi.resume(tmp_path / "run", steps=640, progress=False)
    assert_trees_close([run.policy for run in resumed.runs], [run.policy for run in expected.runs])
    assert len({run.eval_return for run in resumed.runs}) > 1
    mosopi.export(tmp_path / "run", tmp_path / "policy.onnx")  # it verifies the model's actions
