# mypy: ignore-errors
"""Confines this process and its descendants, so that they can reach no server but the private one.

Three rules overlap, and none can be lifted again:

- Landlock refuses a TCP connection to any other port, also from C code such as libpq.
- seccomp refuses every socket that is not TCP, unless Python's `socket` module creates it.
- An audit hook checks the whole address of each Python socket, and refuses SQLite files.
"""

import ctypes
import errno
import functools
import os
import re
import socket
import struct
import sys
from urllib.parse import urlsplit

# For each processor: its AUDIT_ARCH, and the number of socket(2).
_ARCHITECTURES = {"x86_64": (0xC000003E, 41), "aarch64": (0xC00000B7, 198)}
_IO_URING_SETUP = 425
_LANDLOCK_CREATE_RULESET = 444
_LANDLOCK_ADD_RULE = 445
_LANDLOCK_RESTRICT_SELF = 446
_LANDLOCK_RULE_NET_PORT = 2
_LANDLOCK_ACCESS_NET_CONNECT_TCP = 2
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2
_SECCOMP_RET_ALLOW = 0x7FFF0000
_SECCOMP_RET_ERRNO = 0x00050000
# Classic BPF opcodes, and offsets in struct seccomp_data.
_LOAD = 0x20
_AND = 0x54
_JUMP_IF_EQUAL = 0x15
_RETURN = 0x06
_NUMBER_OFFSET = 0
_ARCH_OFFSET = 4
_ARGUMENTS_OFFSET = 16
_SOCKET_TYPE_MASK = 0xF
# socket(2) ignores the high 32 bits of its family. These tell the filter that Python is the caller.
_AUDITED_SOCKET_MARKER = 0x39AD17ED
# The sockets of the job's failpoint and of multiprocessing.
_ALLOWED_PATH = re.compile(r"^/proc/self/fd/\d+/failpoints-|/pymp-")
_ADDRESS_EVENTS = ("socket.connect", "socket.sendto", "socket.sendmsg")

_libc = ctypes.CDLL(None, use_errno=True)


@functools.cache
def confine_process():
    """Raise RuntimeError if the kernel cannot do it."""
    url = urlsplit(os.environ["NINELIVES_URL"])
    try:
        # Both kernel rules apply only to the calling thread and to those that it starts.
        if len(os.listdir("/proc/self/task")) > 1:  # noqa: PTH208
            raise OSError("a thread was started before the app's import")
        architecture, socket_number = _ARCHITECTURES[os.uname().machine]
        _call(_libc.prctl, _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        _restrict_tcp(url.port)
        _restrict_socket_types(architecture, socket_number)
    except (OSError, KeyError) as error:
        raise RuntimeError(
            "the app cannot be kept from the servers that its settings name, which takes seccomp "
            f"and the Landlock of Linux 6.7 or later, on x86-64 or arm64: {error}"
        ) from error
    _mark_python_sockets(socket_number)
    _audit_addresses((url.hostname, url.port))


def _call(function, *arguments):
    values = (ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)
    if (result := function(*values)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _restrict_tcp(port):
    handled = struct.pack("QQ", 0, _LANDLOCK_ACCESS_NET_CONNECT_TCP)
    ruleset = _call(_libc.syscall, _LANDLOCK_CREATE_RULESET, handled, len(handled), 0)
    rule = struct.pack("QQ", _LANDLOCK_ACCESS_NET_CONNECT_TCP, port)
    _call(_libc.syscall, _LANDLOCK_ADD_RULE, ruleset, _LANDLOCK_RULE_NET_PORT, rule, 0)
    _call(_libc.syscall, _LANDLOCK_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _restrict_socket_types(architecture, socket_number):
    encode = struct.Struct("HBBI").pack
    allow = encode(_RETURN, 0, 0, _SECCOMP_RET_ALLOW)
    refuse = encode(_RETURN, 0, 0, _SECCOMP_RET_ERRNO | errno.EACCES)

    def load_argument(index):
        return encode(_LOAD, 0, 0, _ARGUMENTS_OFFSET + 8 * index)

    def return_if(value, result):
        return encode(_JUMP_IF_EQUAL, 0, 1, value) + result

    def return_unless(value, result):
        return encode(_JUMP_IF_EQUAL, 1, 0, value) + result

    instructions = ctypes.create_string_buffer(
        encode(_LOAD, 0, 0, _ARCH_OFFSET)
        + return_unless(architecture, refuse)
        + encode(_LOAD, 0, 0, _NUMBER_OFFSET)
        + return_if(_IO_URING_SETUP, refuse)  # It creates sockets without socket(2).
        + return_unless(socket_number, allow)
        + encode(_LOAD, 0, 0, _ARGUMENTS_OFFSET + 4)
        + return_if(_AUDITED_SOCKET_MARKER, allow)
        + load_argument(0)
        + return_if(socket.AF_NETLINK, allow)  # getaddrinfo lists the interfaces through it.
        + return_if(socket.AF_UNIX, refuse)
        + load_argument(1)
        + encode(_AND, 0, 0, _SOCKET_TYPE_MASK)
        + return_unless(socket.SOCK_STREAM, refuse)
        + load_argument(2)
        + return_if(0, allow)
        + return_if(socket.IPPROTO_TCP, allow)
        + refuse
    )
    program = struct.pack("HP", len(instructions) // len(allow), ctypes.addressof(instructions))
    _call(_libc.prctl, _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program, 0, 0)


def _mark_python_sockets(socket_number):
    initialize = socket.socket.__init__

    def initialize_marked(self, family=-1, type=-1, proto=-1, fileno=None):
        if fileno is None:
            family = socket.AF_INET if family == -1 else family
            type = socket.SOCK_STREAM if type == -1 else type
            proto = max(proto, 0)
            arguments = (_AUDITED_SOCKET_MARKER << 32 | family, type | socket.SOCK_CLOEXEC, proto)
            fileno = _call(_libc.syscall, socket_number, *arguments)
        initialize(self, family, type, proto, fileno)

    socket.socket.__init__ = initialize_marked


def _audit_addresses(private_address):
    def is_allowed(address):
        if isinstance(address, tuple):
            return address[:2] == private_address
        return _ALLOWED_PATH.search(os.fsdecode(address))

    def check_event(event, arguments):
        if event in _ADDRESS_EVENTS:
            if arguments[1] is not None and not is_allowed(arguments[1]):
                message = f"ninelives refused the app's connection to {arguments[1]!r}"
                raise PermissionError(errno.EACCES, message)
        elif event == "sqlite3.connect" and os.fsdecode(arguments[0]) not in ("", ":memory:"):
            raise PermissionError(f"ninelives refused the app's connection to {arguments[0]!r}")

    sys.addaudithook(check_event)
