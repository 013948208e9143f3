"""Pack the packages that a GPU machine without a package registry lacks.

    python benchmarks/pack.py INSTALLED OUTPUT_DIRECTORY [--python-version 3.12] [--robots]

Run it where the project is installed with the extras `gymnax`, `playground` and `warp`. INSTALLED
is the output of `pip freeze` on the GPU machine, which must already have JAX for CUDA. There:

    mkdir site && cat OUTPUT_DIRECTORY/part-* | tar -xJ -C site && export PYTHONPATH=$PWD/site:$PWD
    export MENAGERIE_ROOT=$PWD/site/menagerie        # if packed with --robots
"""

import argparse
import importlib.metadata
import itertools
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT = "mosopi-jax"
EXTRAS = ("gymnax", "playground", "warp")
# Test data, examples and viewers, which no benchmark imports.
EXCLUDED_PATHS = re.compile(
    r"^(bin|warp/(tests|examples)|mujoco/(assets|doc|studio|mjx/test_data))(/|$)|filament"
)
PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(5, 40)] + ["manylinux2014_x86_64"]


def find_missing_packages(installed_names):
    """Return the local version of each dependency that is not in `installed_names`."""
    versions, visited, pending = {}, set(), [(PROJECT, extra) for extra in ("", *EXTRAS)]
    while pending:
        name, extra = pending.pop()
        if name in installed_names or (name, extra) in visited:
            continue
        visited.add((name, extra))
        versions[name] = importlib.metadata.version(name)
        for requirement in map(Requirement, importlib.metadata.requires(name) or []):
            if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
                dependency = canonicalize_name(requirement.name)
                pending += [(dependency, option) for option in ("", *requirement.extras)]
    return versions


def install_packages(versions, python_version, site_directory):
    """Unpack wheels for the target interpreter. Of the project, only the metadata is written."""
    metadata = site_directory / f"mosopi_jax-{versions[PROJECT]}.dist-info" / "METADATA"
    metadata.parent.mkdir(parents=True)
    metadata.write_text(importlib.metadata.distribution(PROJECT).read_text("METADATA"))
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    command += ["--only-binary=:all:", f"--python-version={python_version}"]
    command += [f"--target={site_directory}", *(f"--platform={name}" for name in PLATFORMS)]
    command += [f"{name}=={version}" for name, version in versions.items() if name != PROJECT]
    subprocess.run(command, check=True)


def copy_robots(menagerie_directory):
    """Copy the robot models of `accelerator.py robots`, which are downloaded if necessary."""
    from accelerator import ROBOT_ENVS

    from mosopi_jax.envs.adapters.playground_robots import list_robots, provide_robots

    for env_name in ROBOT_ENVS.values():
        task_name = env_name.removeprefix("playground:")
        for robot in list_robots(task_name):
            shutil.copytree(provide_robots(task_name) / robot, menagerie_directory / robot)


def write_parts(site_directory, output_directory, part_bytes):
    def select_member(member):
        return None if EXCLUDED_PATHS.search(member.name) else member

    with tempfile.TemporaryFile() as archive:
        with tarfile.open(fileobj=archive, mode="w:xz") as tar:
            for path in sorted(site_directory.iterdir()):
                tar.add(path, path.name, filter=select_member)
        archive.seek(0)
        for index in itertools.count():
            if not (content := archive.read(part_bytes)):
                return
            (output_directory / f"part-{index:02}").write_bytes(content)
            print(f"part-{index:02}: {len(content) / 1e6:.1f} MB")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("installed", type=Path, metavar="INSTALLED")
    parser.add_argument("output_directory", type=Path, metavar="OUTPUT_DIRECTORY")
    parser.add_argument("--python-version", default="3.12", help="of the GPU machine")
    parser.add_argument("--part-mb", type=float, default=60, help="maximum size of a part")
    parser.add_argument("--robots", action="store_true", help="add the models of Go1 and G1")
    args = parser.parse_args()
    if any(args.output_directory.glob("part-*")):
        parser.error(
            f"{args.output_directory} already contains part-* files; choose another directory"
        )
    args.output_directory.mkdir(parents=True, exist_ok=True)
    names = re.findall(r"(?m)^\w[\w.-]*", args.installed.read_text(encoding="utf-8-sig"))
    versions = find_missing_packages(set(map(canonicalize_name, names)) - {PROJECT})
    print("packing", *sorted(versions))
    with tempfile.TemporaryDirectory() as directory:
        if args.robots:
            copy_robots(Path(directory, "menagerie"))
        install_packages(versions, args.python_version, Path(directory))
        write_parts(Path(directory), args.output_directory, int(args.part_mb * 1e6))


if __name__ == "__main__":
    main()
