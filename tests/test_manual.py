"""Run each page's code blocks in order, in an empty directory, with shortened training."""

import re
import shlex
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest

import mosopi_jax as mosopi
from mosopi_jax.cli import main

ROOT = Path(__file__).parents[1]
MANUAL_PATHS = sorted(ROOT.glob("docs/*.md"))
CODE_BLOCK = re.compile(r"(?s)```(python|sh|json)\n(.*?)```")
MOSOPI_COMMAND = re.compile(r"(?m)(?:^|&& )mosopi (.*)")
NEEDS_ANOTHER_HOST = re.compile(r"--distributed|gs://")
FAST_PAGE_NAMES = ("exact.md",)
PAGES_WITH_CODE = [
    pytest.param(path, id=path.name, marks=() if path.name in FAST_PAGE_NAMES else pytest.mark.slow)
    for path in (ROOT / "README.md", *MANUAL_PATHS)
    if CODE_BLOCK.search(path.read_text())
]


@pytest.fixture
def shortened_training(monkeypatch):
    """Divide the iteration count of every run by 100."""
    count_iterations = mosopi.Algorithm.iterations
    monkeypatch.setattr(
        mosopi.Algorithm, "iterations", lambda algo, steps: count_iterations(algo, steps) // 100 + 1
    )


def run_config(config_text):
    Path("config.json").write_text(config_text)
    assert main(["train", "--config", "config.json"]) == 0


def run_file(file_name, code):
    """Save `code`; check the environment that it defines, or else run it as a script."""
    Path(file_name).write_text(code)
    if "def make(" in code:
        mosopi.check_env(mosopi.make(f"{file_name}:make"))
    else:
        exec(code, {"__name__": "__main__"})


def run_commands(shell_code):
    for arguments in MOSOPI_COMMAND.findall(shell_code):
        if not NEEDS_ANOTHER_HOST.search(arguments):
            assert main(shlex.split(arguments)) == 0, arguments


@pytest.mark.usefixtures("shortened_training")
@pytest.mark.parametrize("page_path", PAGES_WITH_CODE)
def test_page_code_runs_without_error(page_path, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", mock.MagicMock())
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "manual"}
    for language, code in CODE_BLOCK.findall(page_path.read_text()):
        if language == "json":
            run_config(code)
        elif file_comment := re.match(r"# (\w+\.py)\n", code):
            run_file(file_comment[1], code)
        elif language == "python":
            exec(code, namespace)
        else:
            run_commands(code)


def test_navigation_lists_every_page():
    """Zensical does not validate the navigation."""
    navigation = tomllib.loads((ROOT / "zensical.toml").read_text())["project"]["nav"]
    assert sorted(navigation) == [path.name for path in MANUAL_PATHS]
