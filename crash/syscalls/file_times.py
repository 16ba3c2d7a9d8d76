"""Translates the real timestamps that the kernel gives to files into virtual time.

The kernel's file clock moves only at each of its ticks, so a timestamp is unambiguous only if the
virtual clock is never advanced within a tick in which a file may have been written.
"""

import time
from bisect import bisect_right
from typing import NamedTuple

from ninelives.crash.syscalls.shared_clock import SharedClock

_CLOCK_REALTIME_COARSE = 5
_PYTHON_DIRECTORIES = ("/__pycache__", "/pymp-")  # Bytecode, and the files of multiprocessing.
_TICK_POLL_SECONDS = 0.0003  # A tick lasts from 1 to 10 ms.


class _Reading(NamedTuple):
    real_ns: int  # The first timestamp to which it applies.
    virtual_ns: int
    is_flowing: bool


class FileTimes:
    def __init__(
        self, clock: SharedClock, shared_directory: str = "", own_directories: tuple[str, ...] = ()
    ) -> None:
        """No worker reads the timestamps in `own_directories`, except in `shared_directory`."""
        self.has_written_files = False
        self.explicit_timestamps: set[int] = set()  # Set by a worker, and so already virtual.
        self._clock = clock
        self._ignored_prefixes = ("/dev/", "/proc/", *(f"{path}/" for path in own_directories))
        self._shared_directory = shared_directory
        self._readings: list[_Reading] = []
        self._tick_ns = 0

    def add_write(self, path: str) -> None:
        """A worker is about to create or change the file at `path`."""
        is_ignored = path.startswith(self._ignored_prefixes) or any(
            name in path for name in _PYTHON_DIRECTORIES
        )
        is_shared = path.startswith(self._shared_directory)
        if not self.has_written_files and (is_shared or not is_ignored):
            self.has_written_files = True
            self._append_reading(time.clock_gettime_ns(_CLOCK_REALTIME_COARSE))

    def add_reading(self) -> None:
        """Files that are written from now on get the clock's present reading."""
        if self.has_written_files:
            self._append_reading(self._tick_ns or time.time_ns())
            self._tick_ns = 0

    def wait_for_new_timestamp(self) -> None:
        """Return once the kernel's next timestamp is later than all that it has given."""
        if self.has_written_files:
            now_ns = time.time_ns()
            while (tick_ns := time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)) <= now_ns:
                time.sleep(_TICK_POLL_SECONDS)
            self._tick_ns = tick_ns

    def translate_timestamp(self, real_ns: int) -> int:
        index = bisect_right(self._readings, real_ns, key=lambda reading: reading.real_ns)
        if not index or real_ns in self.explicit_timestamps or real_ns > time.time_ns():
            return real_ns
        reading = self._readings[index - 1]
        return reading.virtual_ns + (real_ns - reading.real_ns if reading.is_flowing else 0)

    def _append_reading(self, real_ns: int) -> None:
        virtual_ns = self._clock.read_monotonic_ns() + self._clock.wall_offset_ns
        self._readings.append(_Reading(real_ns, virtual_ns, self._clock.is_flowing))
