"""Who can reach a worker's ports, on hosts that are network namespaces. No Ray is started."""

import subprocess
import sys

import hosts
import pytest
from processes import ROOT, eventually

pytestmark = [
    pytest.mark.timed,
    pytest.mark.skipif(not hosts.are_possible(), reason="can't make network namespaces"),
]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
# Python, with none of root's rights.
PYTHON = "setpriv", "--bounding-set=-all", "--inh-caps=-all", sys.executable

SERVER = """
import sys
from raydist.cluster import guard
first = guard.replace(guard.reserve(), sys.argv[1:])
server = guard.reserve(port := first.getsockname()[1])
server.listen()
print(port, flush=True)
input()
first.close()
print("unguarded", flush=True)
input()
"""


@pytest.mark.parametrize("version", [4, 6])
def test_a_guard_lets_in_its_own_host_and_the_members_alone(version):
    with hosts.Network() as network:
        everyone = home, member, _ = network.head, network.plug(), network.plug()
        for number, host in enumerate(everyone, 1):
            if version == 6:
                host.ip, device = f"2001:db8::{number}", "hub" if host is home else "eth0"
                host.run("ip", "addr", "add", f"{host.ip}/64", "dev", device, "nodad")
            else:  # As in many containers. gRPC then listens on a socket of another family.
                host.run("sh", "-c", "echo 1 > /proc/sys/net/ipv6/conf/lo/disable_ipv6")
        absent = [f"198.51.100.{n}" for n in range(200)] + ["2001:db9::3", "2001:db8::1:0:3"]
        server = home.popen([*PYTHON, "-c", SERVER, *absent, member.ip], **PIPES)
        port = int(server.stdout.readline())
        assert [host.reached(home.ip, [port]) for host in everyone] == [[port], [port], []]
        server.stdin.write("\n")
        assert server.stdout.readline() == "unguarded\n"
        assert [host.reached(home.ip, [port]) for host in everyone] == [[port]] * 3


def test_a_stranger_cant_reach_tensorflow_and_an_idle_group_connects_again():
    """gRPC closes a channel that has been idle for 30 minutes, and here after a second."""
    with hosts.Network() as network:
        members = [network.plug(), network.plug()]
        # The second calls from another address than the one that it is known by.
        members[1].run("ip", "addr", "add", "192.0.2.99/32", "dev", "eth0")
        members[1].run("ip", "route", "add", members[0].ip, "dev", "eth0", "src", "192.0.2.99")
        command = [
            "TF_GRPC_DEFAULT_OPTIONS=grpc.client_idle_timeout_ms=1000",
            *PYTHON,
            ROOT / "tests/scripts/guarded_worker.py",
        ]
        workers = [
            host.popen([*command, str(rank), host.ip], **PIPES) for rank, host in enumerate(members)
        ]
        ports = [int(worker.stdout.readline()) for worker in workers]
        addresses = [f"{host.ip}:{port}" for host, port in zip(members, ports, strict=True)]

        def tell(line):
            for worker in workers:
                print(line, file=worker.stdin)

        def assert_sums_and_is_closed():
            tell("sum")
            assert [worker.stdout.readline() for worker in workers] == ["True\n"] * 2
            for host, other, port in zip(members, members[::-1], ports, strict=True):
                assert set(host.listening()) == {port}
                assert other.reached(host.ip, [port]) == [port]
                assert network.head.reached(host.ip, [port]) == []

        tell(" ".join(addresses))
        assert_sums_and_is_closed()
        eventually(lambda: not members[0].run("ss", "-tnH", "dst", addresses[1]))
        assert_sums_and_is_closed()
