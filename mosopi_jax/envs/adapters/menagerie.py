"""Downloads of single robot models from MuJoCo Menagerie, at an exact commit.

PyPI's `mujoco-menagerie` is not used, as each of its releases has other files than the commit for
which Playground's tasks are written.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs

from mosopi_jax.errors import InputError

REPOSITORY_URL = "https://github.com/google-deepmind/mujoco_menagerie.git"
_TIMEOUT_SECONDS = 1200
_GIT_VARIABLES = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_HTTP_LOW_SPEED_LIMIT": "1000",  # bytes per second, below which a transfer has stalled
    "GIT_HTTP_LOW_SPEED_TIME": "60",
}
# Inside a Git hook, these would redirect the commands to the user's repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


def get_cache_directory(commit: str) -> Path:
    """Return the directory that has a subdirectory for each downloaded robot.

    Args:
        commit: The full hash of a Menagerie commit.
    """
    return platformdirs.user_cache_path("mosopi") / f"menagerie-{commit[:12]}"


def download_robot(robot: str, commit: str) -> None:
    """Add a robot to the cache directory, unless it is there. Concurrent calls are safe.

    Args:
        robot: A directory of Menagerie, such as "unitree_go1".
        commit: The full hash of a Menagerie commit, against which Git verifies the files.
    """
    robot_directory = get_cache_directory(commit) / robot
    if robot_directory.is_dir():
        return
    print(f"Downloading {robot} from MuJoCo Menagerie to {robot_directory}", file=sys.stderr)
    try:
        robot_directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=robot_directory.parent, prefix=".") as clone:
            _run_git(clone, "init")
            _run_git(clone, "remote", "add", "origin", REPOSITORY_URL)
            _run_git(clone, "sparse-checkout", "set", robot)
            _run_git(clone, "fetch", "--depth=1", "--filter=blob:none", "origin", commit)
            _run_git(clone, "checkout", commit)  # fetches the selected files
            Path(clone, robot).rename(robot_directory)
    except (OSError, subprocess.TimeoutExpired) as error:
        if not robot_directory.is_dir():  # else another process has completed it
            raise InputError(
                f"cannot download the robot model {robot} ({error}). Without Git or a network,"
                f" set MENAGERIE_ROOT to a copy of {REPOSITORY_URL} at commit {commit[:12]}"
            ) from error


def _run_git(directory: str, *arguments: str) -> None:
    variables = {
        name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES
    }
    process = subprocess.run(
        ["git", "-C", directory, *arguments],
        env=_GIT_VARIABLES | variables,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_TIMEOUT_SECONDS,
    )
    if process.returncode:
        lines = process.stderr.strip().splitlines() or [f"exit status {process.returncode}"]
        reason = next((line for line in lines if line.startswith("fatal:")), lines[-1])
        raise OSError(f"git {arguments[0]}: {reason}")
