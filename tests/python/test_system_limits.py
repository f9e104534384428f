"""A limit of the system's or an inherited UCX_* variable fails a transfer with its cause."""

import textwrap
from pathlib import Path

import pytest

from programs import needs_namespaces, needs_root, run

# The receiver forks before anything has a thread, and learns the address through a pipe.
FAILS_WITH = """
import resource

def leave_descriptors(count, held=[]):
    time.sleep(0.2)  # until every node has reached the coordinator
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    error_of(lambda: [held.append(os.dup(0)) for _ in range(200)])
    for _ in range(count):
        os.close(held.pop())

def nothing():
    pass

def fails_with(
    cause, at_sender=nothing, at_receiver=nothing, before_receive=nothing, takes=("ucx", "ucx")
):
    def check(transfer):
        error = error_of(lambda: transfer.wait(20))
        assert isinstance(error, kf.TransferError) and cause in str(error), error
        assert "on both sides" not in str(error) and "has stopped" not in str(error), error

    def receive():
        at_receiver()
        address = os.read(reading, 100).decode().strip()
        with start(kf.Receiver, address, transport=takes[1]) as receiver:
            os.read(reading, 1)
            before_receive()
            check(receiver.receive("request", range(64), timeout=10))

    reading, writing = os.pipe()
    join = forked(receive)
    with kf.Coordinator() as host, start(kf.Sender, host.address, transport=takes[0]) as sender:
        os.write(writing, host.address.encode().ljust(100))
        outgoing = sender.send("request", range(64), timeout=10)
        at_sender()
        os.write(writing, b"!")
        check(outgoing)
        join()
"""


def run_pair(program, **options):
    run(FAILS_WITH + textwrap.dedent(program), **options)


@pytest.mark.parametrize(
    ("transports", "variable", "value"),
    [
        ("tcp", "UCX_TCP_RX_SEG_SIZE", "64k"),
        ("sysv", "UCX_MM_SEG_SIZE", "4k"),
        ("posix", "UCX_POSIX_FIFO_SIZE", "16"),
    ],
)
def test_buffers_of_another_size_are_refused(transports, variable, value):
    run_pair(f"""
        os.environ["UCX_TLS"] = "{transports}"
        inherit = lambda: os.environ.update({variable}="{value}")
        fails_with("{variable}={value}", at_receiver=inherit)
    """)


@needs_namespaces
def test_a_range_of_ports_that_has_run_out_is_named():
    run_pair(
        """
        import socket
        os.environ["UCX_TLS"] = "tcp"
        taken = [socket.create_server(("127.0.0.1", port)) for port in (7810, 7811)]
        fails_with("UCX_TCP_PORT_RANGE", lambda: os.environ.update(UCX_TCP_PORT_RANGE="7810-7811"))
        """,
        isolated=True,
    )


@pytest.mark.parametrize(
    ("left", "takes", "token"),
    [
        (0, ("auto", "auto"), ""),
        (0, ("auto", "auto"), "secret"),
        (1, ("mapped", "mapped"), ""),
        (2, ("tcp", "tcp"), "secret"),
        (5, ("tcp", "tcp"), ""),
        (4, ("ucx", "ucx"), ""),
        (12, ("auto", "ucx"), ""),
        (24, ("ucx", "ucx"), ""),
    ],
)
def test_a_senders_lack_of_descriptors_is_named(left, takes, token):
    run_pair(f"""
        if "{token}":
            os.environ["KVFERRY_TOKEN"] = "{token}"
        fails_with("ulimit -n", lambda: leave_descriptors({left}), takes={takes})
    """)


@pytest.mark.parametrize("left", [0, 1, 3])
def test_a_receivers_lack_of_descriptors_is_named(left):
    run_pair(f"""
        starve = lambda: leave_descriptors({left})
        fails_with("ulimit -n", before_receive=starve, takes=("tcp", "tcp"))
    """)


def test_peer_after_peer_is_told_while_the_sender_goes_on_leaking():
    run_pair("""
        def leak(held=[]):
            while os.read(asked, 1):
                error_of(lambda: [held.append(os.dup(0)) for _ in range(200)])

        def receive():
            address = os.read(reading, 100).decode()
            receivers = [start(kf.Receiver, address) for _ in range(3)]
            os.read(reading, 1)
            for number, receiver in enumerate(receivers):
                error = error_of(receiver.receive(f"r{number}", range(64), timeout=10).wait)
                assert "ulimit -n" in str(error), error
                time.sleep(0.1)
                os.write(asking, b"!")
                time.sleep(0.05)

        (reading, writing), (asked, asking) = os.pipe(), os.pipe()
        join = forked(receive)
        with kf.Coordinator() as host, start(kf.Sender, host.address) as sender:
            os.write(writing, host.address.encode())
            offers = [sender.send(f"r{number}", range(64)) for number in range(3)]
            leave_descriptors(0)
            threading.Thread(target=leak, daemon=True).start()
            os.write(writing, b"!")
            join()
    """)


@needs_root
def test_a_lack_of_threads_is_named_and_stops_no_node():
    run_pair("""
        os.setuid(54321)  # root has no such limit
        most = resource.getrlimit(resource.RLIMIT_NPROC)[1]
        def limit():
            time.sleep(0.2)
            resource.setrlimit(resource.RLIMIT_NPROC, (1, most))
        fails_with("ulimit -u", limit, takes=("tcp", "tcp"))
    """)


@pytest.mark.skipif(any(Path("/sys/class/infiniband").glob("*")), reason="needs no RDMA port")
def test_auto_on_the_host_does_not_load_ucx_without_rdma():
    run("""
        with kf.Coordinator() as host:
            outgoing = start(kf.Sender, host.address).send("request", range(64))
            start(kf.Receiver, host.address).receive("request", range(64)).wait(20)
        assert "libucp" not in open("/proc/self/maps").read()
    """)
