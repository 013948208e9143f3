"""The record of trusted import paths: those that this user has specified or consented to.

A shared run directory may name arbitrary code. The record is stored in the user's data directory,
so that a run directory cannot supply its own.
"""

import contextlib
import hashlib
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from mosopi_jax.errors import InputError

_trusted_in_process: set[Path] = set()


def _get_marker_path(import_path: str) -> Path:
    module, _, name = import_path.strip().rpartition(":")
    if module.endswith(".py"):
        module = str(Path(module).expanduser().resolve())
    digest = hashlib.sha256(f"{module}:{name}".encode(errors="backslashreplace")).hexdigest()
    return platformdirs.user_data_path("mosopi") / "trusted" / digest


def record_trust(import_paths: Iterable[str]) -> None:
    """Record `import_paths`, such as `my_file.py:make`, as trusted by this user."""
    for marker in set(map(_get_marker_path, import_paths)) - _trusted_in_process:
        _trusted_in_process.add(marker)
        with contextlib.suppress(OSError):  # without a writable home, trust ends with the process
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()


def require_trust(import_paths: Iterable[str], trust_code: bool) -> None:
    """Raise `InputError` unless all of `import_paths` are trusted.

    Args:
        import_paths: The code that is about to be imported.
        trust_code: Whether the user consents to it now. Consent is recorded.
    """
    markers = {path: _get_marker_path(path) for path in import_paths}
    untrusted_paths = [
        path
        for path, marker in markers.items()
        if not (marker in _trusted_in_process or marker.exists())
    ]
    if untrusted_paths and not trust_code:
        raise InputError(
            f"loading this configuration would run {', '.join(map(repr, untrusted_paths))}, which"
            " is not yet trusted; review that code, then pass --trust-code (in Python,"
            " trust_code=True)"
        )
    record_trust(untrusted_paths)
