"""The testbed runner's exceptions, and the codes that say why a scenario failed."""

from enum import Enum, auto

from ninelives.harness.model.errors import NinelivesError


class FailureCode(Enum):
    TIMEOUT = auto()
    EXIT_STATUS = auto()
    SIGNAL = auto()
    OUTPUT_LIMIT = auto()
    ORPHANED_PROCESSES = auto()
    INVALID_JSON = auto()
    INVALID_DOCUMENT = auto()
    WRONG_SCENARIO = auto()
    IMPLEMENTATION_MISMATCH = auto()
    ENTRY_MISMATCH = auto()
    AUDIT_ADAPTER_ERROR = auto()
    AUDIT_COPIED_EXPECTATION = auto()
    AUDIT_ENTRY_MISMATCH = auto()


class RunnerError(NinelivesError):
    """An unusable suite, selection or adapter. The official runner exits 1 for all of them."""

    exit_status = 1


class AdapterError(Exception):
    """One invocation of the adapter returned no usable document."""

    def __init__(self, code: FailureCode, message: str, stderr: bytes) -> None:
        stderr_lines = stderr.decode(errors="replace").strip().splitlines()
        self.code = code
        self.lines = [f"the adapter {message}", *(f"stderr: {line}" for line in stderr_lines)]
        super().__init__("\n  ".join(self.lines))
