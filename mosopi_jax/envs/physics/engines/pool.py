"""A pool of stateful simulators, for host callbacks that run concurrently."""

import contextlib
from collections.abc import Callable, Hashable, Iterator


class SimulatorPool[Simulator]:
    """Reusable simulators. Several devices call back at once, and a simulator serves one caller.

    It needs no lock, as `dict.setdefault`, `list.pop` and `list.append` are atomic.
    """

    def __init__(self) -> None:
        self._idle_simulators: dict[Hashable, list[Simulator]] = {}

    @contextlib.contextmanager
    def acquire(self, key: Hashable, create: Callable[[], Simulator]) -> Iterator[Simulator]:
        """Yield a simulator for exclusive use. It is discarded if the context raises.

        Args:
            key: Identifies the simulators that are interchangeable.
            create: Builds a simulator if none is idle under `key`.
        """
        idle_simulators = self._idle_simulators.setdefault(key, [])
        try:
            simulator = idle_simulators.pop()
        except IndexError:
            simulator = create()
        yield simulator
        idle_simulators.append(simulator)
