import json
import re

import imageio.v3 as imageio
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from probes import TargetTrackingEnv
from scipy import stats

import mosopi_jax as mosopi
from mosopi_jax.cli import main
from mosopi_jax.config.overrides import serialise_config
from mosopi_jax.outputs.curves import Series, aggregate_runs, compute_interquartile_mean


def write_run_directory(
    path,
    final_returns,
    preset="moppo",
    env="target-tracking",
    overrides=None,
    steps=(100, 200),
    **fields,
):
    """Write a synthetic run directory. Returns grow linearly, to `final_returns` at step 200."""
    algo = mosopi.configure(mosopi.presets.PRESETS[preset](TargetTrackingEnv()), fields)
    runs = [
        {"seed": i, "overrides": (overrides or [{}] * 99)[i]} for i in range(len(final_returns))
    ]
    config = {"format_version": 1, "env": env, "algorithm": serialise_config(algo), "runs": runs}
    config |= dict.fromkeys(("engine", "episode_length", "horizon", "init_from"))
    rows = [
        {"run": run, "step": step, "seconds": step / 10, "eval_return": final_return * step / 200}
        for step in steps
        for run, final_return in enumerate(final_returns)
    ]
    path.mkdir(parents=True)
    (path / "config.json").write_text(json.dumps(config))
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=30))
def test_interquartile_mean_matches_scipy_trim_mean(values):
    expected = stats.trim_mean(values, 0.25)
    assert compute_interquartile_mean(np.array(values)) == pytest.approx(expected, abs=1e-6)


def test_confidence_interval_matches_scipy_stratified_bootstrap():
    rng = np.random.default_rng(1)
    strata = [rng.normal(0, 1, 12), rng.normal(3, 0.5, 20)]
    curve = aggregate_runs(
        [[Series(np.zeros(1), np.array([y])) for y in stratum] for stratum in strata]
    )

    def compute_pooled_mean(*samples, axis):
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    low, high = stats.bootstrap(
        strata, compute_pooled_mean, method="percentile", rng=rng
    ).confidence_interval
    assert (curve.low[0], curve.high[0]) == pytest.approx((low, high), abs=0.03)


def test_load_metrics_adds_varying_fields_as_columns(tmp_path):
    overrides = [{"evaluation.m": m} for m in (1, 1, 5, 5)]
    write_run_directory(tmp_path / "a", [1, 3, 10, 30], overrides=overrides)
    write_run_directory(tmp_path / "b", [7], **{"critic.network.hidden": "8,8"})
    data_frame = pd.DataFrame(mosopi.load_metrics(tmp_path, tmp_path / "a"))
    keys = ["critic.network.hidden", "evaluation.m"]
    means = data_frame[data_frame.step == 200].groupby(keys).eval_return.mean()
    assert means.to_dict() == {("128x128", 1): 2, ("128x128", 5): 20, ("8x8", 5): 7}
    assert "gamma" not in data_frame
    assert set(data_frame.preset) == {"moppo"}


def test_plot_groups_by_preset_and_swept_field_across_directories(tmp_path):
    write_run_directory(tmp_path / "a", [2, 4], overrides=[{"gamma": 0.5}, {"gamma": 0.9}])
    write_run_directory(tmp_path / "b", [0, 10, 20, 1000], "ppo")
    write_run_directory(tmp_path / "c", [30], "ppo")
    curves = mosopi.plot(tmp_path, tmp_path / "out.svg", x="Seconds")["target-tracking"]
    final_means = {name: curve.centre[-1] for name, curve in curves.items()}
    assert final_means == {"moppo gamma=0.5": 2, "moppo gamma=0.9": 4, "ppo": 20}
    assert list(curves["ppo"].x) == [10, 20]
    curves = mosopi.plot(tmp_path, tmp_path / "out.svg", by="preset")["target-tracking"]
    assert curves["moppo"].centre[-1] == 3


def test_plot_omits_aggregate_panel_when_only_one_of_several_curves_is_shared(tmp_path):
    for env in ("small", "large"):
        write_run_directory(tmp_path / env, [1, 2], env=env)
    assert "all tasks" in mosopi.plot(tmp_path, tmp_path / "out.svg")
    write_run_directory(tmp_path / "sac", [2], "sac", env="small")
    assert "all tasks" not in mosopi.plot(tmp_path, tmp_path / "out.svg")


def test_aggregate_panel_is_invariant_to_reward_scale(tmp_path):
    for env, reward_scale in (("small", 1), ("large", 1000)):
        write_run_directory(tmp_path / f"{env}1", [4 * reward_scale] * 2, env=env, steps=(0, 200))
        write_run_directory(
            tmp_path / f"{env}2", [reward_scale] * 2, "ppo", env=env, steps=(0, 200)
        )
    write_run_directory(tmp_path / "sac", [2], "sac", env="small")
    aggregate_panel = mosopi.plot(tmp_path, tmp_path / "out.pdf")["all tasks"]
    final_means = {name: curve.centre[-1] for name, curve in aggregate_panel.items()}
    assert final_means == {"moppo": 1, "ppo": 0.25}
    assert (tmp_path / "out.pdf").read_bytes().startswith(b"%PDF")


def test_plot_truncates_curve_to_common_steps_when_run_is_in_progress(tmp_path):
    run_directory = write_run_directory(tmp_path / "run", [2, 4], steps=(50, 100, 200))
    (run_directory / "metrics.jsonl").write_text((run_directory / "metrics.jsonl").read_text()[:-9])
    assert main(["plot", str(run_directory), "--out", str(tmp_path / "new" / "Curve.PNG")]) == 0
    assert imageio.imread(tmp_path / "new" / "Curve.PNG").shape[1] > 800
    curve = mosopi.plot(run_directory, tmp_path / "out.svg")["target-tracking"]["moppo"]
    assert (list(curve.x), list(curve.centre)) == ([50, 100], [0.75, 1.5])


def test_plot_keeps_diverged_run_in_mean_and_escapes_labels(tmp_path):
    run_directory = write_run_directory(tmp_path / "run", [2, 4], steps=[100], name="_$a^$ <b>")
    with (run_directory / "metrics.jsonl").open("a") as metrics_file:
        metrics_file.write('{"run": 0, "step": 150, "seconds": 15, "diverged": true}\n')
        metrics_file.write('{"run": 1, "step": 200, "seconds": 20, "eval_return": 9}\n')
    [curve] = mosopi.plot(run_directory, tmp_path / "out.svg")["target-tracking"].values()
    assert curve.centre[-1] == (1 + 9) / 2
    assert "_$a^$ &lt;b&gt; (2 runs, 1 diverged)" in (tmp_path / "out.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --out old.jpg", r"\.png or \.pdf or \.svg"),
        ("run --out old.png --metric eval_retrun", "did you mean 'eval_return'"),
        ("run --out old.png --by gamma", "column to group by"),
        ("run --out old.png --x hours", "steps, seconds"),
        ("run --out old.png/inside.png", "cannot write"),
        ("run missing --out old.png", "missing is not a run directory"),
        ("empty --out old.png", "no metrics have been logged"),
        ("many_runs --out old.png", "at most 32 curves; got 40.*--by"),
    ],
)
def test_plot_rejects_invalid_arguments_and_keeps_existing_file(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    write_run_directory(tmp_path / "run", [1])
    write_run_directory(tmp_path / "empty", [1], steps=[])
    write_run_directory(
        tmp_path / "many_runs", range(40), overrides=[{"gamma": i / 50} for i in range(40)]
    )
    (tmp_path / "old.png").write_text("old")
    assert main(["plot", *arguments.split()]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert (tmp_path / "old.png").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 4
