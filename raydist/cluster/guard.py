"""Keeps strangers from a gRPC server that has yet to start, with no privilege and no proxy.

Linux lets sockets share a port (`SO_REUSEPORT`), and a small BPF program choose which of them gets
each new connection. The guard is the port's first socket, and answers nobody. The server will be the
second. The program sends this machine and the group's hosts to the server, and all others to the
guard. It runs only as a connection is made, and gRPC may make one at any time: it connects when it
first needs a peer, and again after a channel has been idle for 30 minutes.
"""

import ctypes
import errno
import ipaddress
import socket
import struct
import sys
from collections.abc import Sequence
from typing import NamedTuple

# Linux's socket options that Python has no names for.
_SO_ATTACH_REUSEPORT_CBPF = 51
_IP_MINTTL = 21
_IPV6_MINHOPCOUNT = 73
# From linux/filter.h: the operations of classic BPF, and the places that a load can name.
_LOAD = 0x20
_JUMP = 0x05
_JUMP_IF_EQUAL = 0x15
_RETURN = 0x06
_PROTOCOL = -0x1000
_DEVICE = -0x1000 + 8
_IP_HEADER = -0x100000
_IPV4_SOURCE = _IP_HEADER + 12
_IPV6_SOURCE = _IP_HEADER + 8
_IPV4 = 0x0800


class _Instruction(NamedTuple):
    """Holds one instruction of classic BPF."""

    operation: int
    value: int
    skipped_if_equal: int = 0
    skipped_if_not: int = 0


# The program returns a socket's index among those that share the port.
_TO_GUARD = _Instruction(_RETURN, 0)
_TO_SERVER = _Instruction(_RETURN, 1)


def reserve(port: int = 0) -> socket.socket:
    """Binds a port with gRPC's options, which sockets must have to share it. 0 is any free port."""
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        reserved = socket.socket(socket.AF_INET6)
        reserved.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    except OSError:
        reserved = socket.socket(socket.AF_INET)
    # A socket that shares from the start could be given a port that another one has.
    if not port:
        reserved.bind(("", 0))
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    if port:
        reserved.bind(("", port))
    return reserved


def replace(reserved: socket.socket, members: Sequence[str]) -> socket.socket | None:
    """Closes `reserved`, and returns a guard on its port, or None if this system can have none.

    Args:
        members: The IP addresses that may reach the server, besides this machine.
    """
    with reserved:
        if not _can_steer(reserved):
            return None
        guard = reserve(reserved.getsockname()[1])
    try:
        # Packets must come with the most hops to live that there can be, and no usual one does.
        # A caller that forges one gets a connection that is never accepted.
        guard.setsockopt(socket.IPPROTO_IP, _IP_MINTTL, 255)
        if guard.family == socket.AF_INET6:
            guard.setsockopt(socket.IPPROTO_IPV6, _IPV6_MINHOPCOUNT, 255)
        guard.listen()
        _attach(guard, _program(members))
    except OSError:  # A program has room for 500 to 2,000 hosts, by the version of Linux.
        guard.close()
        return None
    return guard


def _can_steer(sharing: socket.socket) -> bool:
    """Returns whether this system runs BPF programs that choose among a port's sockets.

    Linux refuses an empty program, while a sandbox that only feigns the option accepts any.
    """
    if sys.platform == "linux":
        try:
            _attach(sharing, [])
        except OSError as error:
            return error.errno == errno.EINVAL
    return False


def _program(members: Sequence[str]) -> list[_Instruction]:
    """Returns the BPF program that sends a new connection to the server or to the guard."""
    ipv4 = [_Instruction(_LOAD, _IPV4_SOURCE)]
    ipv6 = []
    for address in map(ipaddress.ip_address, members):
        if isinstance(address, ipaddress.IPv6Address) and not address.ipv4_mapped:
            # Four words must match. After one that doesn't, the rest of this address is skipped.
            for at, word in enumerate(struct.unpack("!4I", address.packed)):
                ipv6.append(_Instruction(_LOAD, _IPV6_SOURCE + 4 * at))
                ipv6.append(_Instruction(_JUMP_IF_EQUAL, word, skipped_if_not=7 - 2 * at))
            ipv6.append(_TO_SERVER)
        else:
            ipv4 += _to_server_if(int.from_bytes(address.packed[-4:]))
    return [
        _Instruction(_LOAD, _DEVICE),
        *_to_server_if(socket.if_nametoindex("lo")),
        _Instruction(_LOAD, _PROTOCOL),
        _Instruction(_JUMP_IF_EQUAL, _IPV4, skipped_if_equal=1),
        _Instruction(_JUMP, len(ipv4) + 1),
        *ipv4,
        _TO_GUARD,
        *ipv6,
        _TO_GUARD,
    ]


def _to_server_if(loaded: int) -> list[_Instruction]:
    """Returns instructions that choose the server if the value last loaded equals `loaded`."""
    return [_Instruction(_JUMP_IF_EQUAL, loaded, skipped_if_not=1), _TO_SERVER]


def _attach(sharing: socket.socket, program: Sequence[_Instruction]) -> None:
    """Attaches a program as a `struct sock_fprog`: its length, and a pointer to its code."""
    packed = (struct.pack("HBBI", code, *skips, value % 2**32) for code, value, *skips in program)
    instructions = ctypes.create_string_buffer(b"".join(packed))
    described = struct.pack("HP", len(program), ctypes.addressof(instructions))
    sharing.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, described)
