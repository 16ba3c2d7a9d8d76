"""A service with its own server and wire protocol takes one new module and one registry line."""

import json
import os
import shutil
from pathlib import Path

import pytest

import ninelives

REGISTRY_LINE = '    "register": "ninelives.harness.services.register:RegisterDriver",\n'
SERVICE_SOURCE = '''
import socket
import sys

from ninelives.crash.protocols.base import ProtocolConnection, Request, Stage
from ninelives.crash.protocols.wire_protocol import WireProtocol
from ninelives.harness.services.base import Service, ServiceDriver
from ninelives.harness.services.process import ServerProcess, reserve_port
from ninelives.workers.fork_server.client import ForkServer

SERVER_SOURCE = """
import socketserver, sys
class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            if line.startswith(b"SET "):
                Handler.value = line[4:]
            self.wfile.write(Handler.value)
socketserver.ThreadingTCPServer.allow_reuse_address = True
socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""

class LineRequest(Request):
    def __init__(self, line):
        self.request_bytes = line

    def format_label(self, format_value):
        return format_value(self.request_bytes.split()[0])

    def format_request(self, format_value):
        yield format_value(self.request_bytes.strip())

    def format_reply(self, format_value):
        yield format_value(self.reply_bytes.strip())

    def iter_identity(self):
        yield self.request_bytes

    def is_reply_empty(self):
        return False

def pop_line(buffer):
    line = bytes(buffer[: buffer.find(b"\\n") + 1])
    del buffer[: len(line)]
    return line

class LineConnection(ProtocolConnection):
    def advance(self):
        if self.request is None and (line := pop_line(self.from_client)):
            self.request = LineRequest(line)
            return self.request
        if self.is_at(Stage.FORWARDED) and (line := pop_line(self.from_server)):
            self.request.reply_bytes = line
            self.request.stage = Stage.REPLY_INTERCEPTED
            return self.request
        return None

class RegisterDriver(ServiceDriver):
    kind = "register"
    display_name = "Register"
    wire_protocol = WireProtocol(LineConnection, default_port=7000)
    has_server = True
    has_concurrent_requests = False

    def open_private(self, cleanup, settings):
        service = RegisterService(self, cleanup.enter_context(ForkServer()), reserve_port(cleanup))
        cleanup.callback(service.server.close)
        return service

class RegisterService(Service):
    def __init__(self, driver, fork_server, port):
        super().__init__(driver, f"register://127.0.0.1:{port}")
        self._address = ("127.0.0.1", port)
        argv = [sys.executable, "-c", SERVER_SOURCE, str(port)]
        self.server = ServerProcess(fork_server, argv, self._is_ready)

    def reset(self):
        with socket.create_connection(self._address) as connection:
            connection.sendall(b"SET 0\\n")
            connection.recv(16)

    def _is_ready(self):
        try:
            self.reset()
        except ConnectionError:
            return False
        return True
'''
SCENARIO_SOURCE = """
import socket
from urllib.parse import urlsplit
from ninelives import Scenario

def send_request(ctx, line):
    with socket.create_connection(("127.0.0.1", urlsplit(ctx.url).port)) as connection:
        connection.sendall(line.encode() + b"\\n")
        return int(connection.recv(16))

def increment(ctx):
    send_request(ctx, f"SET {send_request(ctx, 'GET') + 1}")

def check_count(ctx):
    assert send_request(ctx, "GET") == 2

scenario = Scenario(store="register", workers=[increment] * 2, checks=[check_count])
"""


@pytest.fixture
def extended_environment(tmp_path):
    """The environment in which `ninelives` is a copy that has the added service."""
    package = tmp_path / "packages" / "ninelives"
    shutil.copytree(Path(ninelives.__file__).parent, package)
    (package / "harness/services/register.py").write_text(SERVICE_SOURCE)
    registry = package / "harness/services/registry.py"
    anchor = "DRIVERS = {\n"
    registry.write_text(registry.read_text().replace(anchor, anchor + REGISTRY_LINE))
    return os.environ | {"PYTHONPATH": str(package.parent)}


def test_explore_finds_lost_update_on_added_service(extended_environment, cli, tmp_path):
    (tmp_path / "counter.py").write_text(SCENARIO_SOURCE)
    command = "explore counter.py:scenario --faults none --jobs 1 --out out"
    process = cli(*command.split(), env=extended_environment)
    assert process.returncode == 1, process
    result = json.loads((tmp_path / "out" / "result.json").read_text())
    assert [violation["kind"] for violation in result["violations"]] == ["check_count"]
    assert process.stdout.count("SET 1") >= 2
