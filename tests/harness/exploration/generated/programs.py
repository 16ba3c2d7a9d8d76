"""The worker programs that the model and the interpreter both execute, and their final states.

A store holds one counter, initially 0, and one set of UUIDs for each key in KEYS. A thread keeps
the list of counter values that it has received. An effect writes that list to a log, and every
thread ends with the effect RECORD, so a final state shows what each thread read.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

KEYS = ("a", "b")
SET_OFFSET = 10  # Not 1, so that a final counter distinguishes SET from INCREMENT.
SHARED_FILE_NAME = "shared"


class SourceEnum(Enum):
    def __repr__(self):
        """Return source code, so that a failing program can be pasted into a test."""
        return str(self)


class Operation(SourceEnum):
    GET = auto()
    GET_WITH_UUID = auto()  # A GET whose request also contains a new UUID.
    GET_FOR_UPDATE = auto()  # Postgres only.
    INCREMENT = auto()  # Returns the new value.
    INCREMENT_IN_FUNCTION = auto()  # A Lua script or SQL function whose reply is constant.
    SET = auto()  # Writes the thread's last received value, or 0, plus SET_OFFSET.
    ADD_UUID = auto()


class Mode(SourceEnum):
    SEQUENTIAL = auto()
    TRANSACTION = auto()
    PIPELINE = auto()
    COMMITTING_PIPELINE = auto()  # Postgres only: BEGIN and COMMIT around all but the last command.


class Effect(SourceEnum):
    SHARED_FILE = auto()  # One file for all workers, so it records their order.
    RECORD = auto()  # ctx.record


class Command(NamedTuple):
    operation: Operation
    key: str


class Step(NamedTuple):
    """A loop whose body sends `commands` in `mode` and then performs `effect`."""

    commands: list[Command]
    mode: Mode = Mode.SEQUENTIAL
    effect: Effect | None = None
    iteration_count: int = 1


class Worker(NamedTuple):
    threads: list[list[Step]]
    uses_pool: bool = False
    has_idle_thread: bool = False


class Program(NamedTuple):
    store: str
    faults: str  # "kill" or "none"
    workers: list[Worker]


@dataclass(frozen=True, order=True)
class FinalState:
    counters: tuple[int, ...]  # In the order of KEYS.
    uuid_counts: tuple[int, ...]
    files: tuple[tuple[str, str], ...]  # File name and content, sorted by name.
    records: tuple[tuple[str, str], ...]  # Thread name and its concatenated lines, sorted by name.


def format_thread_name(worker_index, thread_index):
    return f"w{worker_index + 1}t{thread_index + 1}"


def format_log_line(thread_name, values):
    return f"{thread_name} {values}\n"
