"""Shared memory through which the orchestrator controls workers without waiting for them.

Each field is one aligned 64-bit word, which is read and written atomically, so there is no lock
that a killed worker could leave held.
"""

import mmap
from collections.abc import Sequence
from pathlib import Path

from ninelives.crash.failpoint import REACHED_TABLE_BYTES

# The block has a fixed size, and `reset` clears two words for each possible worker in each trial.
MAX_WORKERS = 1000

_WORD_BYTES = 8
_USES_LOGGER_INDEX = 0
_IS_RUNNING_INDEX = 1
_ADVANCE_MS_INDEX = 2
_FIRST_ARMED_ID_INDEX = 3
_SLOT_COUNT = MAX_WORKERS + 1  # Slot 0 belongs to the scenario's hooks.
_FIRST_SKEW_MS_INDEX = _FIRST_ARMED_ID_INDEX + _SLOT_COUNT
_SIZE_BYTES = _WORD_BYTES * (_FIRST_SKEW_MS_INDEX + _SLOT_COUNT) + REACHED_TABLE_BYTES


class ControlBlock:
    def __init__(self, path: Path | None = None) -> None:
        """Without `path`, the block is private to this process."""
        if path is None:
            self._bytes = memoryview(bytearray(_SIZE_BYTES))
        else:
            with path.open("a+b") as file:
                file.truncate(_SIZE_BYTES)
                self._bytes = memoryview(mmap.mmap(file.fileno(), _SIZE_BYTES))
        self._words = self._bytes.cast("q")
        self.reached_failpoints = self._bytes[-REACHED_TABLE_BYTES:]

    @property
    def is_running(self) -> bool:
        """The value of `ctx.running` in a stress run."""
        return self._words[_IS_RUNNING_INDEX] == 1

    @is_running.setter
    def is_running(self, value: bool) -> None:
        self._words[_IS_RUNNING_INDEX] = value

    @property
    def advance_ms(self) -> int:
        """The total time that the trial has skipped."""
        return self._words[_ADVANCE_MS_INDEX]

    @advance_ms.setter
    def advance_ms(self, value: int) -> None:
        self._words[_ADVANCE_MS_INDEX] = value

    def get_advance_view(self) -> Sequence[int]:
        """Return a live view of `advance_ms`, which each operation reads without a call."""
        return self._words[_ADVANCE_MS_INDEX : _ADVANCE_MS_INDEX + 1].toreadonly()

    @property
    def uses_logger(self) -> bool:
        """Whether any worker has read `ctx.log`. `reset` does not clear it."""
        return self._words[_USES_LOGGER_INDEX] == 1

    @uses_logger.setter
    def uses_logger(self, value: bool) -> None:
        self._words[_USES_LOGGER_INDEX] = value

    def get_skew_ms(self, slot: int) -> int:
        return self._words[_FIRST_SKEW_MS_INDEX + slot]

    def set_skew_ms(self, slot: int, skew_ms: int) -> None:
        self._words[_FIRST_SKEW_MS_INDEX + slot] = skew_ms

    def set_armed_failpoint_id(self, slot: int, failpoint_id: int) -> None:
        """0 disarms all of the worker's failpoints."""
        self._words[_FIRST_ARMED_ID_INDEX + slot] = failpoint_id

    def get_armed_failpoint_view(self, slot: int) -> Sequence[int]:
        """Return a live view of one element, which `failpoint` reads without a function call."""
        index = _FIRST_ARMED_ID_INDEX + slot
        return self._words[index : index + 1].toreadonly()

    def reset(self) -> None:
        offset = _WORD_BYTES * _IS_RUNNING_INDEX
        self._bytes[offset:] = bytes(_SIZE_BYTES - offset)
