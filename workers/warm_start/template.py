"""The orchestrator's side of a template process, which `bootstrap.py` implements.

A template is a child of the fork server, and so has the environment, clock and tracer of any
worker. The kernel kills it with the fork server, and its children with it.
"""

import marshal
import os
import select
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from multiprocess.connection import Connection

from ninelives.workers.fork_server import server
from ninelives.workers.fork_server.client import CALL_TIMEOUT_SECONDS, ChildProcess, ForkServer
from ninelives.workers.warm_start.command import PythonCommand
from ninelives.workers.warm_start.recording import ModuleRecord

_MARSHAL_VERSION = 4  # The newest that Python 3.11 reads.


def encode_message(*fields: object) -> bytes:
    return marshal.dumps(fields, _MARSHAL_VERSION)  # type: ignore[arg-type]


class Template:
    def __init__(
        self,
        fork_server: ForkServer,
        command: PythonCommand,
        variables: Mapping[str, str],
        modules: Sequence[ModuleRecord],
        spare_count: int,
    ) -> None:
        """Start to import `modules`, without waiting for that.

        Each child forks `spare_count` processes for `spare_interpreters.py`.
        """
        self._fork_server = fork_server
        self._control, child_socket = socket.socketpair()
        self._control.setblocking(True)
        self._output, output_writer = os.pipe()
        with child_socket:
            self.process = fork_server.fork(
                _exec_template,
                command.create_bootstrap_argv("template"),
                dict(variables),
                descriptors=[child_socket.fileno(), output_writer],
            )
        os.close(output_writer)
        origins = {module.name: module.origin for module in modules}
        # A module without an origin is a namespace package, or is created by another's import.
        names = [module.name for module in modules if module.origin]
        with suppress(ConnectionError), Connection(os.dup(self._control.fileno())) as connection:
            connection.send_bytes(
                encode_message(command.mode, command.target, origins, names, spare_count)
            )

    def is_usable(self) -> bool:
        """Wait for the imports. Return False if they failed or printed, or the process has died."""
        return self._has_imported and self.process.wait(0) is None

    def fork_child(self, connection: int, output: int) -> ChildProcess:
        """The child runs no user code until it has received a message on `connection`."""
        status_reader, status_writer = os.pipe()
        with suppress(ConnectionError):  # `ChildProcess.handle` reports the template's death.
            socket.send_fds(self._control, [b"1"], [status_writer, connection, output])
        os.close(status_writer)
        return ChildProcess(status_reader, self._fork_server)

    def close(self) -> None:
        """The process exits when it reads the end of its socket."""
        self._control.close()
        self.process.close()
        os.close(self._output)

    @cached_property
    def _has_imported(self) -> bool:
        poller = select.poll()
        poller.register(self._control, select.POLLIN)
        poller.register(self._output, select.POLLIN)
        events = poller.poll(CALL_TIMEOUT_SECONDS * 1000)
        return events == [(self._control.fileno(), select.POLLIN)]


def _exec_template(control: int, output: int, argv: list[str], variables: dict[str, str]) -> None:
    os.set_inheritable(control, True)
    os.environ.update(variables)
    server.exec_command(0, output, output, [*argv, str(control)], dict(os.environ))
