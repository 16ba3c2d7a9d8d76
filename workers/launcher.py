"""The orchestrator's side of a worker process, and the pool of preforked processes.

Each process has its own connection and output pipe: a killed process can leave a shared queue's
lock held.
"""

import os
import socket
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import msgspec
from multiprocess.connection import Connection

from ninelives.crash import process_tree
from ninelives.workers import logger, main
from ninelives.workers.control_block import ControlBlock
from ninelives.workers.exit_report import ExitReport
from ninelives.workers.fork_server.client import ForkServer
from ninelives.workers.warm_start.pool import CommandStart, TemplatePool, WarmStart
from ninelives.workers.warm_start.template import Template

# Node has no warm start, but can keep its compiled modules in this directory.
_NODE_CACHE_VARIABLE = "NODE_COMPILE_CACHE"


class WorkerProcess:
    """A process that runs no user code until `send_start_request` is called."""

    def __init__(self, parent: ForkServer | Template) -> None:
        self.start_message = b""
        parent_socket, child_socket = socket.socketpair()
        self.output, output_writer = os.pipe()
        self.connection = Connection(parent_socket.detach())
        with child_socket:
            descriptors = [child_socket.fileno(), output_writer]
            if isinstance(parent, Template):
                self.child = parent.fork_child(*descriptors)
            else:
                self.child = parent.fork(main.serve_start_requests, descriptors=descriptors)
        os.close(output_writer)
        os.set_blocking(self.output, False)

    def send_start_request(self) -> None:
        # If the process has died, `child` reports its exit.
        with suppress(ConnectionError):
            self.connection.send_bytes(self.start_message)

    def read_exit_report(self) -> ExitReport | None:
        with suppress(EOFError, ConnectionError):
            if self.connection.poll():
                return msgspec.json.decode(self.connection.recv_bytes(), type=ExitReport)
        return None

    def close(self) -> None:
        self.connection.close()
        self.child.close()
        os.close(self.output)


class PreforkPool:
    """Processes forked in advance, so that starting or restarting a worker costs one message."""

    def __init__(self, fork_server: ForkServer, control_block: ControlBlock) -> None:
        self.templates = TemplatePool(fork_server)
        self.retained_pids: set[int] = set()  # Those that `kill_orphans` leaves running.
        self._fork_server = fork_server
        self._control_block = control_block
        self._has_preloaded_logger = False
        self._unused_processes: deque[WorkerProcess] = deque()
        self._released_processes: dict[str, WorkerProcess] = {}

    def prefork(self, process_count: int) -> None:
        """Fork until `process_count` processes are unused."""
        if self._control_block.uses_logger and not self._has_preloaded_logger:
            # Each incarnation would otherwise spend much of its lifetime on this import.
            self._has_preloaded_logger = True
            self._fork_server.submit(logger.preload_logger)
        while len(self._unused_processes) < process_count:
            self._unused_processes.append(WorkerProcess(self._fork_server))

    def acquire(
        self,
        request: main.StartRequest,
        task: Callable[..., object] | Sequence[str | os.PathLike[str]],
        declared_variables: Mapping[str, str],
    ) -> WorkerProcess:
        """`task` and `declared_variables` are the worker's own, with their placeholders."""
        worker_name = request.config.worker
        if request.argv and not callable(task):
            start = self.templates.prepare_start(
                CommandStart(
                    task=tuple(task),
                    declared_variables=declared_variables,
                    worker_name=worker_name,
                    incarnation=request.config.incarnation,
                    argv=request.argv,
                    variables=request.environment,
                )
            )
            if isinstance(start, WarmStart):
                process = WorkerProcess(start.template)
                process.start_message = start.message
                return process
            variables = request.environment
            is_recorded = start != request.argv  # It must see the variables of a warm start.
            is_cached = self.templates.is_enabled and not is_recorded
            if is_cached and _NODE_CACHE_VARIABLE not in os.environ:
                cache_directory = self._fork_server.directory / "node-cache"
                variables = {_NODE_CACHE_VARIABLE: str(cache_directory)} | variables
            request = msgspec.structs.replace(request, argv=start, environment=variables)
        if worker_name in self._released_processes:
            process = self._released_processes.pop(worker_name)
        else:
            self.prefork(1)
            process = self._unused_processes.popleft()
        process.start_message = msgspec.json.encode(request)
        return process

    def release(self, worker_name: str, process: WorkerProcess) -> None:
        """Reuse `process` for the same worker's next incarnation."""
        self._released_processes[worker_name] = process

    def kill_released(self) -> None:
        while self._released_processes:
            _, process = self._released_processes.popitem()
            process.child.kill()
            process.close()

    def kill_orphans(self) -> None:
        """Kill the processes that workers have left running, which the fork server has adopted."""
        is_nested_server = self._fork_server.is_nested_server
        pooled_pids = {process.child.pid for process in self._list_processes()}
        pooled_pids |= {template.process.pid for template in self.templates.list_templates()}
        pooled_pids |= self.retained_pids
        pids = set(process_tree.list_children(self._fork_server.handle.pid)) - pooled_pids
        for orphan in process_tree.create_handles(pids):
            if not is_nested_server(orphan):
                process_tree.kill_tree(orphan, is_nested_server)

    def close(self) -> None:
        for process in self._list_processes():
            process.close()
        for template in self.templates.list_templates():
            template.close()

    def _list_processes(self) -> list[WorkerProcess]:
        return [*self._unused_processes, *self._released_processes.values()]
