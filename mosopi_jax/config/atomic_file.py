"""Replacing a local file so that readers see either its old contents or all of its new ones."""

import os
import tempfile
from pathlib import Path


def create_staging_directory(parent_directory: Path) -> tempfile.TemporaryDirectory:
    """Create a temporary directory, whose files can be renamed within `parent_directory`."""
    return tempfile.TemporaryDirectory(prefix=".draft-", dir=parent_directory)


def commit_file(temporary_path: Path, path: Path) -> None:
    """Wait until `temporary_path` is on disk, and rename it to `path` on the same file system."""
    with temporary_path.open("r+b") as file:
        os.fsync(file.fileno())
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path.replace(path)
