"""The schema of a Jepsen event. After decoding, `process` and `f` are hashable."""

from typing import Any, Literal

import msgspec

from ninelives.harness.checking.operations import NULL

ProcessId = int | str


class JepsenEvent(msgspec.Struct, gc=False):
    """A composed nemesis has vectors or maps as `process` and `f`. They become their JSON text."""

    process: Any
    type: Literal["invoke", "ok", "fail", "info"]
    f: Any = None
    value: msgspec.Raw = NULL
    index: int | None = None

    def __post_init__(self) -> None:
        if type(self.process) is not int and type(self.process) is not str:
            self.process = _encode_name(self.process)
        if type(self.f) is not str and self.f is not None:
            self.f = _encode_name(self.f)


def _encode_name(value: object) -> str:
    return msgspec.json.encode(value, order="sorted").decode()
