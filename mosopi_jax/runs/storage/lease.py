"""The lease that locks a `gs://` prefix, where there are no file locks."""

import contextlib
import logging
import os
import threading
import time
import uuid

from mosopi_jax.runs.storage.paths import StoragePath, convert_errors, get_file_system

LEASE_RENEWAL_SECONDS = 5.0
LEASE_TIMEOUT_SECONDS = 60.0


class LeaseHeldError(Exception):
    """Another process holds the lease."""


class Lease:
    """A lock object that contains its owner's token, and that the owner rewrites periodically.

    Every write is conditional on the object's generation, so at most one contender succeeds. A
    contender measures the timeout on its own clock, so clocks need not be synchronised.

    Args:
        path: The URL of the lock object.
    """

    def __init__(self, path: StoragePath) -> None:
        self._path, self._url = path, os.fspath(path)
        self._file_system = get_file_system(path)
        self._token = uuid.uuid4().hex.encode()
        self._released = threading.Event()
        self._renewal_thread = threading.Thread(target=self._renew_until_released, daemon=True)

    def acquire(self) -> None:
        """Take a lease that is free or expired, or raise `LeaseHeldError`."""
        if generation := self._read_generation():
            message = "%s exists; waiting up to %g s for it to expire."
            logging.getLogger(__name__).warning(message, self._url, LEASE_TIMEOUT_SECONDS)
        deadline = time.monotonic() + LEASE_TIMEOUT_SECONDS
        while generation and time.monotonic() < deadline:
            time.sleep(LEASE_RENEWAL_SECONDS / 5)
            previous_generation, generation = generation, self._read_generation()
            if generation not in (0, previous_generation):
                raise LeaseHeldError(self._url)
        self._write_token(generation)
        if not self._is_owned():
            raise LeaseHeldError(self._url)
        self._renewal_thread.start()

    def check_ownership(self) -> None:
        """Raise `OSError` if the lease has expired and another process has taken it."""
        if not self._is_owned():
            raise OSError(f"another process has taken over {self._path.parent}")

    def release(self) -> None:
        """Stop renewing the lease, and delete it if this process still owns it."""
        self._released.set()
        self._renewal_thread.join()
        with contextlib.suppress(OSError), convert_errors(self._path):  # it expires in any case
            if self._is_owned():
                self._file_system.rm_file(self._url)

    def _is_owned(self) -> bool:
        with contextlib.suppress(FileNotFoundError), convert_errors(self._path):
            return self._file_system.cat_file(self._url) == self._token
        return False

    def _read_generation(self) -> int:
        """Return 0, as GCS's preconditions do, if the object does not exist."""
        with contextlib.suppress(FileNotFoundError), convert_errors(self._path):
            return int(self._file_system.info(self._url)["generation"])
        return 0

    def _write_token(self, generation: int) -> None:
        """Write nothing if the object's generation differs from `generation`."""
        from gcsfs.retry import GenerationMismatchError

        mismatch_errors = FileExistsError, GenerationMismatchError
        with contextlib.suppress(*mismatch_errors), convert_errors(self._path):
            self._file_system.pipe_file(self._url, self._token, if_generation_match=generation)

    def _renew_until_released(self) -> None:
        while not self._released.wait(LEASE_RENEWAL_SECONDS):
            with contextlib.suppress(OSError):  # the next renewal retries
                generation = self._read_generation()
                if self._is_owned():
                    self._write_token(generation)
