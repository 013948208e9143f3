"""Deferring SIGINT, SIGTERM and SIGHUP until a checkpoint can be saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, and a checkpoint has been saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def _list_deferred_signals() -> list[int]:
    """SIGHUP is included if the platform has it, unless it is ignored, as under `nohup`."""
    sighup = getattr(signal, "SIGHUP", None)
    if sighup and signal.getsignal(sighup) != signal.SIG_IGN:
        return [signal.SIGINT, signal.SIGTERM, sighup]
    return [signal.SIGINT, signal.SIGTERM]


@contextlib.contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield the list that received signals are appended to. A second SIGINT raises immediately."""
    received_signals: list[int] = []

    def record_signal(signal_number: int, _frame: object) -> None:
        if signal_number == signal.SIGINT and signal_number in received_signals:
            raise KeyboardInterrupt
        received_signals.append(signal_number)

    with contextlib.ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():
            for signal_number in _list_deferred_signals():
                previous_handler = signal.signal(signal_number, record_signal)
                cleanup.callback(signal.signal, signal_number, previous_handler or signal.SIG_DFL)
        yield received_signals
