"""The rows of `metrics.jsonl` as TensorBoard event files, in one directory per run."""

import contextlib
import io
import re
import time

from mosopi_jax.config.extras import require_extra
from mosopi_jax.runs.storage.directory import Row, RunDirectory
from mosopi_jax.runs.storage.paths import StoragePath

with require_extra("tensorboard", "TensorBoard's curves"):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.tensorflow_stub import errors
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import PyRecordReader_New
    from tensorboard.summary.writer.record_writer import RecordWriter


_FILE_PREFIX = "events.out.tfevents."


def _read_wall_times(path: StoragePath) -> dict[int, float]:
    """Return the wall time of each step in an event file, up to any truncated record."""
    wall_times = {}
    with contextlib.suppress(errors.OpError):
        reader = PyRecordReader_New(str(path))
        while True:
            reader.GetNext()
            event = Event.FromString(reader.record())
            wall_times[event.step] = event.wall_time
    return wall_times


class TensorBoardWriter:
    """Keeps no file open, as a sweep may have more runs than a process has file descriptors."""

    def __init__(self, run_directory: RunDirectory) -> None:
        self._run_directory = run_directory
        self._event_directory = run_directory.path / "tensorboard"
        self._file_name = f"{_FILE_PREFIX}{time.time_ns()}"
        self._wall_times: dict[str, dict[int, float]] = {}

    def write_rows(self, rows: list[Row]) -> None:
        """Replace the event files of this class, and keep their wall times and any other file."""
        self._run_directory.flush()
        for path in sorted(self._event_directory.glob(f"run*/{_FILE_PREFIX}*")):
            if re.fullmatch(
                rf"run\d+/{re.escape(_FILE_PREFIX)}\d+", f"{path.parent.name}/{path.name}"
            ):
                self._wall_times.setdefault(path.parent.name, {}).update(_read_wall_times(path))
                path.unlink()
        self.append_rows(rows)
        self._wall_times.clear()

    def append_rows(self, rows: list[Row]) -> None:
        for row in rows:
            path = self._event_directory / f"run{row['run']}" / self._file_name
            wall_time = self._wall_times.get(path.parent.name, {}).get(row["step"], time.time())
            event = Event(wall_time=wall_time, step=row["step"])
            for name in sorted(row.keys() - {"run", "step"}):
                event.summary.value.add(tag=name, simple_value=row[name])
            record = io.BytesIO()
            RecordWriter(record).write(event.SerializeToString())
            self._run_directory.append_bytes(path, record.getvalue(), fsync=False)
