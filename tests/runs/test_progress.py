"""The header that a sweep prints."""

import pytest
from probes import TargetTrackingEnv, make_small_algorithm

from mosopi_jax.runs.progress import ProgressReporter
from mosopi_jax.runs.specification.config import SweepConfig
from mosopi_jax.runs.specification.environment import Spaces
from mosopi_jax.runs.specification.grid import list_runs

ENV = TargetTrackingEnv()


def make_sweep_config(grid):
    algo = make_small_algorithm("moppo", ENV)
    runs = list_runs(algo, seed=0, seeds=2, grid=grid)
    return SweepConfig(
        env=ENV.name,
        env_args={},
        engine=None,
        episode_length=ENV.episode_length,
        steps=1600,
        horizon=1600,
        eval_every=160,
        eval_episodes=10,
        checkpoint_every=None,
        tensorboard=False,
        init_from=None,
        init_run=None,
        dataset=None,
        dataset_run=None,
        teacher=None,
        teacher_run=None,
        algorithm=algo,
        runs=runs,
        batches=[list(range(len(runs)))],
        spaces=Spaces.from_env(ENV),
        env_hashes={},
    )


# An iteration has 32 environment steps, and 5 critic epochs over 128 targets.
@pytest.mark.parametrize(
    ("grid", "ratio", "batch_size"),
    [
        ({}, "0.625", "32"),
        ({"gamma": [0.5, 0.6]}, "0.625", "32"),
        ({"evaluation.batch_size": [16, 64]}, "0.3125 to 1.25", "16 to 64"),
        ({"evaluation.batch_size": [256]}, "0.1562", "128"),
        ([{}, {"evaluation": "lstd"}], "0.625", "32"),
    ],
)
def test_header_shows_update_to_data_ratio_and_minibatch_size(grid, ratio, batch_size, capsys):
    ProgressReporter(quiet=False).report_start(make_sweep_config(grid), None)
    assert capsys.readouterr().out.splitlines()[1] == (
        f"Update-to-data ratio: {ratio} critic gradient steps per environment step,"
        f" minibatch size {batch_size}"
    )


def test_header_omits_update_to_data_ratio_without_gradient_steps(capsys):
    config = make_sweep_config({"evaluation": ["lstd"]})
    ProgressReporter(quiet=False).report_start(config, None)
    assert len(capsys.readouterr().out.splitlines()) == 1
