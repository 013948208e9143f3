"""Callbacks, TensorBoard, and warm starts."""

import shutil

import optuna
import pytest
from commands import TARGET_TRACKING_ENV, build_train_argv, read_directory, read_metrics
from probes import DelayedRewardEnv, TargetTrackingEnv, assert_trees_close, make_small_algorithm
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mosopi_jax as mosopi
from mosopi_jax.cli import main

ENV = mosopi.make(TARGET_TRACKING_ENV)
ALGO = make_small_algorithm("moppo", ENV)


def run_sweep(algo=ALGO, env=ENV, **options):
    return mosopi.sweep(algo, env, **{"steps": 1600, "progress": False} | options)


@pytest.fixture(scope="module")
def trained_result(tmp_path_factory):
    return run_sweep(out=tmp_path_factory.mktemp("trained"), checkpoint_every=640, tensorboard=True)


def test_callback_receives_every_row_and_cannot_modify_results(trained_result):
    received_rows = []
    result = run_sweep(callback=lambda row: received_rows.append(row) or row.pop("step"))
    assert [row | {"step": 0} for row in result.runs[0].metrics] == [
        row | {"step": 0} for row in received_rows
    ]
    assert_trees_close(result.runs[0].policy, trained_result.runs[0].policy)


@pytest.mark.parametrize(("request_step", "final_step"), [(320, 320), (352, 384)])
def test_run_stopped_by_callback_is_evaluated_saved_and_resumable(
    trained_result, tmp_path, request_step, final_step
):
    [run] = run_sweep(out=tmp_path, callback=lambda row: row["step"] == request_step).runs
    assert (run.metrics[-1]["step"], run.eval_return is None) == (final_step, False)
    assert_trees_close(mosopi.load_policy(tmp_path), run.policy)
    assert_trees_close(
        mosopi.resume(tmp_path, progress=False).runs[0].policy, trained_result.runs[0].policy
    )


@pytest.mark.slow
def test_batch_stops_only_when_callback_has_stopped_every_run():
    result = run_sweep(seeds=2, callback=lambda row: row["step"] == (160, 480)[row["run"]])
    assert [run.metrics[-1]["step"] for run in result.runs] == [480, 480]


def test_optuna_prunes_trial_from_callback():
    def compute_objective(trial):
        def report_row(row):
            if "eval_return" in row:
                trial.report(row["eval_return"], row["step"])
                if trial.should_prune():
                    raise optuna.TrialPruned

        overrides = {"greedy.learning_rate": (1e-2, 1e-9)[trial.number]}
        return run_sweep(mosopi.configure(ALGO, overrides), callback=report_row).runs[0].eval_return

    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner(1, 480))
    study.optimize(compute_objective, n_trials=2)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED"]


def test_tensorboard_has_no_duplicate_events_after_resume(trained_result, tmp_path):
    directory = shutil.copytree(trained_result.out, tmp_path / "run")
    shutil.rmtree(directory / "checkpoints" / "1600")
    assert main(["resume", str(directory)]) == 0
    accumulator = EventAccumulator(
        str(directory / "tensorboard" / "run0"), purge_orphaned_data=False
    )
    event_values = [
        (event.step, event.value) for event in accumulator.Reload().Scalars("eval_return")
    ]
    eval_rows = [row for row in read_metrics(directory) if "eval_return" in row]
    assert event_values == [(row["step"], pytest.approx(row["eval_return"])) for row in eval_rows]


def test_warm_start_has_trained_policy_and_critic_at_first_step(trained_result, tmp_path):
    expected_contents = read_directory(trained_result.out)
    flags = ["--init-from", str(trained_result.out), "--seed", "5", "--eval-every", "32"]
    assert main(build_train_argv("moppo", tmp_path / "child", *flags)) == 0
    first_row, untrained_row = (
        read_metrics(tmp_path / "child")[0],
        trained_result.runs[0].metrics[0],
    )
    assert first_row["train_return"] > 4 > untrained_row["train_return"]
    assert first_row["value_estimate"] == pytest.approx(
        read_metrics(trained_result.out)[-1]["value_estimate"], abs=0.2
    )
    assert read_metrics(tmp_path / "child")[-1]["eval_return"] > 4.5
    assert read_directory(trained_result.out) == expected_contents


@pytest.mark.slow
def test_warm_start_uses_source_run_with_same_index_or_init_run(tmp_path):
    parents = run_sweep(seeds=2, out=tmp_path)
    frozen_policy_algo = mosopi.configure(ALGO, {"greedy.learning_rate": 1e-20})
    for init_run, source_indices in ((None, (0, 1)), (1, (1, 1))):
        children = run_sweep(frozen_policy_algo, seeds=2, init_from=tmp_path, init_run=init_run)
        for child, source_index in zip(children.runs, source_indices, strict=True):
            assert_trees_close(child.policy.actor, parents.runs[source_index].policy.actor, 1e-6)
    with pytest.raises(mosopi.InputError, match="has 2 runs; choose one with --init-run"):
        run_sweep(init_from=tmp_path)


class TwoActionEnv(TargetTrackingEnv):
    action_space = mosopi.Box(-1, 1, 2)


@pytest.mark.parametrize(
    ("overrides", "env", "message"),
    [
        ({"policy.network.hidden": "8"}, ENV, r"policy.network.hidden is \[16\] in .*, and \[8\]"),
        ({"critic.network.activation": "tanh"}, ENV, "critic.network.activation is relu"),
        ({"critic": "v", "source": "rollout"}, ENV, "critic is q"),
        ({"normalisation.observations": False}, ENV, "normalisation.observations"),
        ({}, DelayedRewardEnv(), "the observation is"),
        ({}, TwoActionEnv(), r"the action is of size 1"),
    ],
)
def test_warm_start_error_names_incompatible_field(
    trained_result, tmp_path, overrides, env, message
):
    with pytest.raises(mosopi.InputError, match=message):
        run_sweep(
            mosopi.configure(ALGO, overrides),
            env,
            init_from=trained_result.out,
            out=tmp_path / "new",
        )
    assert not (tmp_path / "new").exists()
