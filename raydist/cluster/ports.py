"""Reserves a worker's ports, and closes them to every host outside its group.

TensorFlow's server runs any graph that it is sent, and always listens on all interfaces. So a guard
takes its port first (see `guard.py`), and lets only the group's hosts through. On one machine the
server is then tied to the loopback device, and needs the guard no more.
"""

import contextlib
import os
import socket
import stat
import sys
from collections.abc import Iterator

from raydist.cluster import guard
from raydist.messages import RING_BROKEN, WorkerConfig
from raydist.runtime import connection
from raydist.util.log import logger

# macOS's options that tie a socket to a device. Python has no names for them.
_IP_BOUND_IF = 25
_IPV6_BOUND_IF = 125


class Ports:
    """Holds a worker's ports from before it joins its group, so that nothing else takes them.

    Args:
        one_machine: Whether all of the group's workers are on this machine.

    Attributes:
        ring: The socket that listens for the neighbours in the ring, until all have called.
        server_port: The port for TensorFlow's server.
    """

    def __init__(self, one_machine: bool) -> None:
        self._one_machine = one_machine
        self.ring = connection.listen(one_machine)
        self._reserved = guard.reserve()
        self.server_port: int = self._reserved.getsockname()[1]
        self._guard: socket.socket | None = None
        if not one_machine:
            self._reserved.listen(connection.BACKLOG)

    @contextlib.contextmanager
    def closed_to_others(self, config: WorkerConfig) -> Iterator[None]:
        """Guards the port of TensorFlow's server, which must be started in the block."""
        if self._one_machine:
            # NCCL has ports of its own, which it opens on the interface that it picks.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        if len(config.addresses) == 1:  # A lone worker starts no server.
            self._reserved.close()
            yield
            return
        members = [] if self._one_machine else self._meet_hosts(config)
        self._guard = guard.replace(self._reserved, members)
        if self._guard:
            os.environ["TF_GRPC_REUSE_PORT"] = "true"
        yield
        with _servers(self.server_port, but=self._guard) as servers:
            if self._one_machine and servers and all(map(_tie_to_loopback, servers)):
                if self._guard:
                    self._guard.close()
            elif not self._guard or {each.family for each in servers} != {self._guard.family}:
                logger.warning(
                    "This system gives no way to close TensorFlow's port %d, which runs what it is "
                    "sent. Keep other hosts from it with a firewall.",
                    self.server_port,
                )

    def _meet_hosts(self, config: WorkerConfig) -> list[str]:
        """Returns the addresses that the group's other hosts call from.

        With several interfaces, or behind NAT, those are not the ones that Ray knows them by. So
        each host's first worker calls all workers elsewhere, and says the group's secret.
        """
        from raydist.engine.comm import links

        servers = list(map(connection.split_address, config.addresses))
        hosts = [host for host, _ in servers]
        own = hosts[config.rank]
        sources = []
        try:
            if hosts.index(own) == config.rank:
                for server in (each for each in servers if each[0] != own):
                    links.call(server, config.secret).close()
            for _ in set(hosts) - {own}:
                _, caller = links.accept(self._reserved, config.secret)
                with caller:
                    sources.append(caller.getpeername()[0])
        except OSError as error:
            raise ConnectionError(f"{RING_BROKEN}: {error}") from None
        return sources


@contextlib.contextmanager
def _servers(port: int, but: socket.socket | None) -> Iterator[list[socket.socket]]:
    """Finds this process's sockets that have `port` on all interfaces."""
    found = []
    with contextlib.ExitStack() as copies:
        for descriptor in {*map(int, os.listdir("/dev/fd"))} - {but.fileno() if but else -1}:
            # Another thread may close a descriptor at any time.
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                    copy = copies.enter_context(socket.socket(fileno=os.dup(descriptor)))
                    is_ip = copy.family in (socket.AF_INET, socket.AF_INET6)
                    if is_ip and copy.getsockname()[:2] in (("::", port), ("0.0.0.0", port)):
                        found.append(copy)
        yield found


def _tie_to_loopback(server: socket.socket) -> bool:
    """Binds a socket to the loopback device, and returns whether that worked.

    Linux before 5.7 allows it only to root.
    """
    try:
        if sys.platform == "linux":
            server.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        elif server.family == socket.AF_INET6:
            server.setsockopt(socket.IPPROTO_IPV6, _IPV6_BOUND_IF, socket.if_nametoindex("lo0"))
        else:
            server.setsockopt(socket.IPPROTO_IP, _IP_BOUND_IF, socket.if_nametoindex("lo0"))
    except OSError:
        return False
    return True
