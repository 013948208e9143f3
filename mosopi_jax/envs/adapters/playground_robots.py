"""The location of the robot models that Playground's locomotion and manipulation tasks load."""

import os
from pathlib import Path

from mosopi_jax.envs.adapters import menagerie, playground_internals
from mosopi_jax.envs.adapters.playground_internals import MENAGERIE_COMMIT
from mosopi_jax.errors import InputError

# The directories of Menagerie that a task reads, by the prefix of its name.
_ROBOTS_BY_PREFIX = {
    "Aero": "tetheria_aero_hand_open",
    "Aloha": "aloha",
    "Apollo": "apptronik_apollo",
    "Barkour": "google_barkour_vb",
    "BerkeleyHumanoid": "berkeley_humanoid",
    "G1": "unitree_g1",
    "Go1": "unitree_go1",
    "H1": "unitree_h1",
    "Leap": "leap_hand",
    "Op3": "robotis_op3",
    "Panda": "franka_emika_panda",
    "PandaRobotiq": "robotiq_2f85_v4",
    "Spot": "boston_dynamics_spot",
    "T1": "booster_t1",
}


def list_robots(task_name: str) -> list[str]:
    """Return the directories of Menagerie that a task reads.

    Args:
        task_name: A task's name as Playground spells it.
    """
    return [robot for prefix, robot in _ROBOTS_BY_PREFIX.items() if task_name.startswith(prefix)]


def provide_robots(task_name: str) -> Path:
    """Point Playground at a directory with a task's robot models, and return that directory.

    It is `$MENAGERIE_ROOT`, or else Playground's own clone if it exists, or else a cache to which
    the models are downloaded. Playground itself would clone every robot, into its package.

    Args:
        task_name: A task's name as Playground spells it.
    """
    robots = list_robots(task_name)
    if root := os.environ.get("MENAGERIE_ROOT"):
        directory = Path(root).expanduser().absolute()
        if missing_robots := [robot for robot in robots if not (directory / robot).is_dir()]:
            raise InputError(
                f"playground:{task_name} needs {directory / missing_robots[0]}, which does not"
                " exist. Unset MENAGERIE_ROOT to download it, or set MENAGERIE_ROOT to a clone of"
                f" {menagerie.REPOSITORY_URL} at commit {MENAGERIE_COMMIT[:12]}"
            )
    else:
        directory = playground_internals.get_menagerie_directory()
        if not all((directory / robot).is_dir() for robot in robots):
            directory = menagerie.get_cache_directory(MENAGERIE_COMMIT)
            for robot in robots:
                menagerie.download_robot(robot, MENAGERIE_COMMIT)
    playground_internals.set_menagerie_directory(directory)
    return directory
