"""Logs the addresses to which a Python function connects, where no tracer sees them."""

import json
import os
import socket
import sys
import weakref
from contextlib import suppress
from functools import cache
from typing import Any

LOG_VARIABLE = "NINELIVES_CONNECTIONS"


@cache
def log_connections(path: str, worker: str) -> None:
    """Append a line of JSON with `worker`, the host and the port or path, for each new address."""
    bound_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
    addresses: set[tuple[str, int | str]] = set()

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("socket.bind", "socket.connect"):
            return
        with suppress(OSError, TypeError):  # An error here would fail the worker's own call.
            if event == "socket.bind":
                bound_sockets.add(arguments[0])
            elif (address := _split_address(arguments[1])) not in addresses:
                addresses.add(address)
                own = (
                    _split_address(each.getsockname())
                    for each in bound_sockets
                    if each.fileno() >= 0
                )
                if all(address[1] != port for _, port in own):
                    with open(path, "a") as log:  # noqa: PTH123
                        log.write(json.dumps([worker, *address]) + "\n")

    sys.addaudithook(on_event)


def _split_address(address: Any) -> tuple[str, int | str]:
    if isinstance(address, tuple):
        return str(address[0]), address[1]
    return "", os.fsdecode(address).strip("\0")
