"""Names, wildcards and firewalls, between two hosts in namespaces of the test's own."""

import shutil
import textwrap

import pytest

from programs import needs_namespaces, run

pytestmark = needs_namespaces
needs_nft = pytest.mark.skipif(not shutil.which("nft"), reason="needs `nft`")

# This process is the decode host, with 10.9.0.2 and fd00::2.
TWO_HOSTS = """
import ctypes

sh('''mount -t tmpfs none /run; mount -t sysfs none /sys; ip netns add prefill
    ip link add eth0 type veth peer name eth0 netns prefill
    ip addr add 10.9.0.2/24 dev eth0; ip addr add fd00::2/64 dev eth0 nodad
    ip -n prefill addr add 10.9.0.1/24 dev eth0; ip -n prefill addr add fd00::1/64 dev eth0 nodad
    ip link set eth0 up; ip -n prefill link set eth0 up; ip -n prefill link set lo up
    echo "127.0.0.1 localhost" > /run/hosts; mount --bind /run/hosts /etc/hosts
    echo "hosts: files" > /run/nsswitch; mount --bind /run/nsswitch /etc/nsswitch.conf''')
os.environ.update(KVFERRY_TOKEN="secret", RESOLV_MULTI="on")
secret, target = bytearray(os.urandom(1024)), bytearray(1024)

def start_prefill(coordinator, listen="0.0.0.0:0", **options):
    def serve():
        libc = ctypes.CDLL(None)
        assert libc.setns(os.open("/run/netns/prefill", os.O_RDONLY), 0) == 0
        assert libc.unshare(0x20000) == 0  # a mount namespace, for its own /sys
        sh("mount -t sysfs none /sys")
        with kf.Coordinator("0.0.0.0:7700"):
            sender = start(kf.Sender, coordinator, secret, listen=listen, **options)
            sender.send("request", range(64), timeout=20).wait()
    return forked(serve)

def receive(coordinator, **options):
    receiver = start(kf.Receiver, coordinator, target, listen="0.0.0.0:0", **options)
    return receiver.receive("request", range(64), timeout=20)
"""


def between_two_hosts(program):
    run(TWO_HOSTS + textwrap.dedent(program), isolated=True)


@pytest.mark.parametrize(
    ("prefill_names", "decode_names"),
    [
        ("localhost:7700", "10.9.0.1:7700"),
        ("0.0.0.0:7700", "[fd00::1]:7700"),
        ("[fd00::1]:7700", "[fd00::1]:7700"),
    ],
)
def test_a_wildcard_is_reached_however_the_coordinator_is_named(prefill_names, decode_names):
    between_two_hosts(f"""
        join = start_prefill("{prefill_names}", transport="tcp")
        receive("{decode_names}").wait()
        assert target == secret
        join()
    """)


def test_a_name_may_resolve_late_and_to_addresses_that_lead_nowhere():
    between_two_hosts("""
        names = ["gone.svc:7700", "coordinator.svc:7700"]
        join = start_prefill(names, transport="tcp", lease=1)
        incoming = receive(names, lease=1)
        time.sleep(0.3)
        assert incoming.state is kf.State.PENDING
        sh("printf '10.9.0.77 coordinator.svc\\n10.9.0.1 coordinator.svc\\n' >> /run/hosts")
        incoming.wait()
        assert target == secret
        join()
    """)


def test_a_node_may_listen_under_a_name_that_resolves_later():
    between_two_hosts("""
        join = start_prefill("localhost:7700", "prefill.svc:7701", transport="tcp")
        time.sleep(0.5)
        sh("echo '10.9.0.1 prefill.svc' >> /run/hosts")
        receive("10.9.0.1:7700").wait()
        assert target == secret
        join()
    """)


@needs_nft
@pytest.mark.parametrize(("encrypt", "path"), [(True, "tls"), (False, "tcp")])
def test_one_forwarded_port_carries_everything(encrypt, path):
    between_two_hosts(f"""
        sh('''ip netns exec prefill nft 'table inet t {{
            chain forward_port {{
                type nat hook prerouting priority -100; tcp dport 443 redirect to 7701; }}
            chain firewall {{
                type filter hook input priority 0;
                tcp flags syn ct original proto-dst != {{ 443, 7700 }} drop; }}; }}'
            nft 'table inet t {{
                chain firewall {{ type filter hook input priority 0; tcp flags == syn drop; }}; }}'
        ''')
        options = {{"transport": "tcp", "encrypt": {encrypt}}}
        join = start_prefill("localhost:7700", "0.0.0.0:7701", advertise="10.9.0.1:443", **options)
        incoming = receive("10.9.0.1:7700", **options)
        incoming.wait()
        assert (target, incoming.report.path) == (secret, "{path}")
        join()
    """)


@pytest.mark.parametrize("encrypt", [True, False])
def test_the_wire_shows_cache_bytes_only_if_asked_to(encrypt):
    between_two_hosts(f"""
        import socket
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(0x0800))
        tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        tap.bind(("eth0", 0))
        options = {{"transport": "tcp"}} | ({{}} if {encrypt} else {{"encrypt": False}})
        join = start_prefill("localhost:7700", **options)
        receive("10.9.0.1:7700", **options).wait()
        join()
        tap.setblocking(False)
        seen = []
        packets = iter(lambda: tap.recv(65536), b"")
        assert isinstance(error_of(lambda: seen.extend(packets)), BlockingIOError)
        assert len(b"".join(seen)) > len(secret)
        assert (secret[:64] in b"".join(seen)) != {encrypt}
    """)


def test_by_default_a_node_listens_on_its_own_port_alone():
    between_two_hosts("""
        join = start_prefill("localhost:7700")
        incoming = receive("10.9.0.1:7700")
        incoming.wait()
        listeners = subprocess.check_output(["ss", "-Hltn"], text=True).splitlines()
        assert len([line for line in listeners if " 127.0.0.1:" not in line]) <= 1, listeners
        join()
    """)
