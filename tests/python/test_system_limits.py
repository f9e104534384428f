"""A limit of the system's or an inherited UCX_* variable fails a transfer with its cause."""

import textwrap
from pathlib import Path

import pytest

from programs import needs_namespaces, run

# The receiver forks before anything has a thread, and learns the address through a pipe.
FAILS_WITH = """
import resource

def leave_descriptors(count, held=[]):
    time.sleep(0.2)  # until every node has reached the coordinator
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    error_of(lambda: [held.append(os.dup(0)) for _ in range(200)])
    for _ in range(count):
        os.close(held.pop())

def fails_with(cause, at_sender=lambda: None, at_receiver=lambda: None, takes=("ucx", "ucx")):
    def check(transfer):
        error = error_of(lambda: transfer.wait(20))
        assert isinstance(error, kf.TransferError) and cause in str(error), error
        assert "on both sides" not in str(error), error

    def receive():
        at_receiver()
        address = os.read(reading, 100).decode().strip()
        with start(kf.Receiver, address, transport=takes[1]) as receiver:
            os.read(reading, 1)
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


@pytest.mark.skipif(any(Path("/sys/class/infiniband").glob("*")), reason="needs no RDMA port")
def test_auto_on_the_host_does_not_load_ucx_without_rdma():
    run("""
        with kf.Coordinator() as host:
            outgoing = start(kf.Sender, host.address).send("request", range(64))
            start(kf.Receiver, host.address).receive("request", range(64)).wait(20)
        assert "libucp" not in open("/proc/self/maps").read()
    """)
