"""Named locations in a worker's code at which the harness can suspend it and inject a fault.

A suspended worker has connected to the socket named by NINELIVES_FAILPOINTS, has sent the name as
one line, and waits for one byte. A program in any language can do the same.
"""

import os
import socket
from collections.abc import Sequence
from zlib import crc32

SOCKET_VARIABLE = "NINELIVES_FAILPOINTS"
ARM_ALL = 1
# One byte for each hash of a name. With 20 failpoints, a misspelt name collides once in 3,000.
REACHED_TABLE_BYTES = 1 << 16

# Both are shared with the orchestrator, so that an unarmed failpoint costs no system call.
_armed_id: Sequence[int] = (ARM_ALL if SOCKET_VARIABLE in os.environ else 0,)
_reached_table: memoryview | None = None
_failpoint_ids: dict[str, int] = {}


def failpoint(name: str) -> None:
    """Mark a location where a crash matters. Outside a run this does nothing."""
    if _reached_table is not None and name not in _failpoint_ids:
        _failpoint_ids[name] = get_failpoint_id(name)
        _reached_table[_failpoint_ids[name] % REACHED_TABLE_BYTES] = 1
    if _armed_id[0] and _armed_id[0] in (ARM_ALL, _failpoint_ids.get(name)):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(os.environ[SOCKET_VARIABLE])
            connection.sendall(name.encode() + b"\n")
            connection.recv(1)


def get_failpoint_id(name: str) -> int:
    """Return the value that arms only this failpoint, so that the others stay fast."""
    return ARM_ALL + 1 + crc32(name.encode())


def was_reached(name: str, reached_table: memoryview) -> bool:
    return bool(reached_table[get_failpoint_id(name) % REACHED_TABLE_BYTES])


def attach_control_block(armed_id: Sequence[int], reached_table: memoryview) -> None:
    global _armed_id, _reached_table
    _armed_id = armed_id
    _reached_table = reached_table
    _failpoint_ids.clear()
