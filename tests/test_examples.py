"""The example scripts in `experiments/`, and the examples in `docs/extending.md`."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from commands import get_cpu_environment, read_metrics, start_process, wait_for_exit

ROOT = Path(__file__).parents[1]


def load_main(name):
    return runpy.run_path(str(ROOT / "experiments" / f"{name}.py"))["main"]


@pytest.mark.slow
def test_custom_greedy_step_trains_and_resumes_in_under_30_lines(tmp_path):
    page = (ROOT / "docs/extending.md").read_text()
    step_code, *_, network_code, _ = re.findall(r"(?s)```python\n(.*?)```", page)
    assert len(step_code.splitlines()) < 30
    (tmp_path / "mirror.py").write_text(step_code)
    process = subprocess.run(
        [sys.executable, "mirror.py"],
        env=os.environ | get_cpu_environment(1),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert "absl" not in process.stderr
    assert read_metrics(tmp_path / "runs/mirror")[-1]["step"] == 6144
    stdout, _ = wait_for_exit(start_process("eval", tmp_path / "runs/mirror", "--json"))
    assert json.loads(stdout)["mean_return"] > 70  # the uniform policy returns about 50
    exec(network_code, {})


@pytest.mark.slow
def test_accelerator_script_solves_inverted_pendulum():
    assert load_main("train_on_accelerator")() >= 950


@pytest.mark.slow
def test_vmap_script_learns_more_slowly_with_small_clip_range():
    small_clip_returns, large_clip_returns = load_main("vmap_seeds_and_hyperparameters")()
    assert small_clip_returns.max() + 5 < large_clip_returns.min()
    assert large_clip_returns[0] != large_clip_returns[1]


@pytest.mark.slow
def test_resume_script_extends_metrics_when_run_directory_exists(tmp_path):
    main = load_main("checkpoint_and_resume")
    before = main(tmp_path, 20_480).runs[0].metrics
    after = main(tmp_path, 40_960).runs[0].metrics
    assert after[: len(before)] == before
    assert after[-1]["step"] == 40_960
