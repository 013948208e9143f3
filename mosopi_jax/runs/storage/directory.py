"""A run directory: `config.json`, `metrics.jsonl`, `checkpoints/`, and its writer's lock."""

import contextlib
import json
import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import filelock

from mosopi_jax.config.trust import record_trust, require_trust
from mosopi_jax.errors import InputError
from mosopi_jax.runs.specification.config import SweepConfig
from mosopi_jax.runs.specification.stored_code import iterate_import_paths
from mosopi_jax.runs.storage.atomic_write import append_to_file, replace_file
from mosopi_jax.runs.storage.lease import Lease, LeaseHeldError
from mosopi_jax.runs.storage.migrations import FORMAT_VERSION, migrate_config
from mosopi_jax.runs.storage.paths import (
    StoragePath,
    convert_errors,
    describe_error,
    is_remote,
    parse_path,
)

Row = dict[str, Any]
"""One line of `metrics.jsonl`."""

_LOCK_NAME = ".lock"
_TEMPORARY_NAME = ".draft"
_FLUSH_INTERVAL_SECONDS = 30.0
_OBJECT_WRITE_INTERVAL_SECONDS = 1.0  # GCS's rate limit for one object


def _read_if_exists(path: StoragePath) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _encode_rows(rows: list[Row]) -> bytes:
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows).encode()


class RunDirectory:
    """Reads and writes the configuration and the metrics of a sweep.

    Args:
        path: A local path or a `gs://` URL. It need not exist yet.
    """

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = parse_path(path)
        self.config_path = self.path / "config.json"
        self.metrics_path = self.path / "metrics.jsonl"
        self.dataset_path = self.path / "dataset.npz"
        self._stored_config: dict[str, Any] | None = None
        # The remaining attributes serve a remote directory only.
        self._lease: Lease | None = None
        self._pending_appends: dict[StoragePath, bytearray] = {}
        self._flush_time = -math.inf
        self._write_times: dict[StoragePath, float] = {}

    def check_empty(self) -> None:
        """Raise `InputError` unless the path is absent, or an empty directory."""
        if self.path.is_dir():
            if {entry.name for entry in self.path.iterdir()} - {_LOCK_NAME, _TEMPORARY_NAME}:
                hint = ", or resume the run in it" if self.config_path.exists() else ""
                raise InputError(f"--out {self.path} is not empty; name another directory{hint}")
        elif self.path.exists():
            raise InputError(f"--out {self.path} is a file; name a new or empty directory")

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other writers. A killed process's file lock is dropped, and its lease expires."""
        with contextlib.ExitStack() as cleanup:
            try:
                if is_remote(self.path):
                    self._lease = Lease(self.path / _LOCK_NAME)
                    self._lease.acquire()
                    cleanup.callback(self._lease.release)
                    cleanup.callback(self.flush)
                else:
                    self.path.mkdir(parents=True, exist_ok=True)
                    lock = filelock.FileLock(self.path / _LOCK_NAME)
                    cleanup.enter_context(lock.acquire(blocking=False))
            except (filelock.Timeout, LeaseHeldError):
                raise InputError(f"another process is writing {self.path}") from None
            except OSError as error:
                cause = describe_error(error)
                raise InputError(f"cannot write to {self.path}: {cause}") from None
            self._stored_config = None  # the previous writer may have changed it
            yield

    def flush(self) -> None:
        """Check that this process still holds the lease, and upload the buffered appends."""
        if self._lease:
            self._lease.check_ownership()
        for path in list(self._pending_appends):
            with convert_errors(path):
                self._replace_file(path, _read_if_exists(path) + self._pending_appends[path])
            del self._pending_appends[path]
        self._flush_time = time.monotonic()

    def append_bytes(self, path: StoragePath, data: bytes, fsync: bool = True) -> None:
        """Append to a file. An object must be rewritten instead, so its appends are buffered."""
        if is_remote(path):
            self._pending_appends.setdefault(path, bytearray()).extend(data)
            if time.monotonic() - self._flush_time > _FLUSH_INTERVAL_SECONDS:
                self.flush()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            append_to_file(path, data, fsync)

    def _replace_file(self, path: StoragePath, data: bytes) -> None:
        """Replace `path` atomically, within the rate limit if it is remote."""
        if is_remote(path):
            elapsed_seconds = time.monotonic() - self._write_times.get(path, -math.inf)
            time.sleep(max(0, _OBJECT_WRITE_INTERVAL_SECONDS - elapsed_seconds))
        replace_file(path, data, self.path / _TEMPORARY_NAME)
        self._write_times[path] = time.monotonic()

    def _write_config(self, config: dict[str, Any]) -> None:
        self.flush()
        self._replace_file(self.config_path, (json.dumps(config, indent=2) + "\n").encode())
        self._stored_config = config

    def write_sweep_config(self, sweep_config: SweepConfig) -> None:
        """Write `config.json`, and record that this user trusts the code that it names."""
        config = sweep_config.to_json()
        record_trust(iterate_import_paths(config))
        self._write_config(config)

    def update_config(self, **changes: Any) -> None:
        """Set keys of `config.json`, and mark it with the current format. Other keys are kept."""
        config = self._stored_config = self._stored_config or self.read_config(dict)
        if (updated := config | changes | {"format_version": FORMAT_VERSION}) != config:
            self._write_config(updated)

    def read_sweep_config(
        self, trust_code: bool = False, transform: Callable[[dict], dict] = dict
    ) -> SweepConfig:
        """Read `config.json`, and import the components that it names.

        Args:
            trust_code: Consent to import code that this user has not named before.
            transform: Applied to the file's contents first.
        """

        def parse_config(config: dict[str, Any]) -> SweepConfig:
            config = transform(config)
            require_trust(iterate_import_paths([config["algorithm"], config["runs"]]), trust_code)
            return SweepConfig.from_json(config)

        return self.read_config(parse_config)

    def read_config[Parsed](self, parse: Callable[[dict[str, Any]], Parsed]) -> Parsed:
        """Return `parse` of the migrated `config.json`. Its errors become an `InputError`."""
        if not self.config_path.is_file():
            raise InputError(f"{self.path} is not a run directory: it has no config.json")
        try:
            return parse(migrate_config(json.loads(self.config_path.read_bytes())))
        except InputError as error:
            raise InputError(f"{self.config_path}: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{self.config_path} is corrupt: {type(error).__name__} {error}"
            ) from None

    def append_rows(self, rows: list[Row]) -> None:
        """Append `rows` to `metrics.jsonl`."""
        self.append_bytes(self.metrics_path, _encode_rows(rows))

    def append_superseded_rows(self, rows: list[Row]) -> None:
        """Archive `rows`, which a resumed run will log again."""
        self.append_bytes(self.path / "superseded-metrics.jsonl", _encode_rows(rows))

    def write_rows(self, rows: list[Row]) -> None:
        """Replace `metrics.jsonl` with `rows`."""
        self.flush()
        self._replace_file(self.metrics_path, _encode_rows(rows))

    def read_rows(self) -> list[Row]:
        """Return the rows, except an unterminated last line that a killed process truncated."""
        lines = _read_if_exists(self.metrics_path).split(b"\n")
        rows = []
        for line_number, line in enumerate(lines, start=1):
            try:
                row = json.loads(line)
                rows.append({key: row[key] for key in ("run", "step", "seconds")} | row)
            except (ValueError, LookupError, TypeError):
                if line.strip() and line_number < len(lines):
                    raise InputError(
                        f"{self.metrics_path} is corrupt at line {line_number}"
                    ) from None
        return rows
