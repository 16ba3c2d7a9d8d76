"""Finds the user at the other end of a loopback TCP connection, for which TCP has no SO_PEERCRED.

The kernel reports uid 0 for a socket that its process has closed. Such a socket has no inode, and
counts as having no owner.
"""

import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

Address = tuple[str, int]

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ALL_STATES = 0xFFFFFFFF
_NO_COOKIE = b"\xff" * 8
_HEADER = struct.Struct("=IHH8x")  # nlmsghdr: length, type, flags.
_REQUEST = struct.Struct("=BB2xI4s16s16s4x8s")  # inet_diag_req_v2.
_RESPONSE = struct.Struct("=4x4s56xII")  # inet_diag_msg: ports, uid, inode.
_RESPONSE_BYTES = 4096  # The response and its optional attributes fit in one page.


def find_peer_uid(connection: socket.socket) -> int | None:
    """Return the uid that owns the peer of an accepted IPv4 `connection`, or None if none does."""
    try:
        peer_address = connection.getpeername()
        local_address = connection.getsockname()
    except OSError:
        return None
    try:
        return query_sock_diag(peer_address, local_address)
    except OSError:
        # Some sandboxes have no sock_diag. The scan is exact too, but takes milliseconds.
        return scan_proc_net(peer_address, local_address)


def query_sock_diag(source: Address, destination: Address) -> int | None:
    """Raise OSError if the kernel has no sock_diag, or does not find the socket."""
    ports = struct.pack("!HH", source[1], destination[1])
    hosts = (socket.inet_aton(source[0]), socket.inet_aton(destination[0]))
    body = _REQUEST.pack(socket.AF_INET, socket.IPPROTO_TCP, _ALL_STATES, ports, *hosts, _NO_COOKIE)
    header = _HEADER.pack(_HEADER.size + len(body), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as netlink:
        netlink.send(header + body)
        response = netlink.recv(_RESPONSE_BYTES, socket.MSG_DONTWAIT)
    if _HEADER.unpack_from(response)[1] != _SOCK_DIAG_BY_FAMILY:
        raise OSError(f"sock_diag found no socket from {source} to {destination}")
    found_ports, uid, inode = _RESPONSE.unpack_from(response, _HEADER.size)
    # If the connection is gone, the lookup returns any listener on the source port.
    return uid if inode and found_ports == ports else None


def scan_proc_net(source: Address, destination: Address) -> int | None:
    # A dual-stack client, such as a JVM, connects from an IPv4-mapped IPv6 address.
    for table, prefix in (("tcp", b""), ("tcp6", bytes(10) + b"\xff\xff")):
        endpoints = [_format_endpoint(prefix, source), _format_endpoint(prefix, destination)]
        with suppress(OSError):
            for line in Path("/proc/net", table).read_text().splitlines():
                fields = line.split()
                if fields[1:3] == endpoints and fields[9] != "0":
                    return int(fields[7])
    return None


def _format_endpoint(prefix: bytes, address: Address) -> str:
    host = prefix + socket.inet_aton(address[0])
    words = (int.from_bytes(host[i : i + 4], sys.byteorder) for i in range(0, len(host), 4))
    return "".join(f"{word:08X}" for word in words) + f":{address[1]:04X}"
