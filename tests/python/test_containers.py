"""Two processes of one machine that cannot map each other's memory."""

import pytest

from programs import needs_namespaces, run

pytestmark = needs_namespaces


@pytest.mark.parametrize("apart", ["Sender", "Receiver"])
@pytest.mark.parametrize("barrier", ["another_user", "own_pid_namespace"])
def test_they_transfer_with_default_settings(barrier, apart):
    program = f"""
        import ctypes
        os.environ["KVFERRY_TOKEN"] = "secret"
        secret = os.urandom(1024)

        def take_part(role):
            memory = bytearray(secret if role == "Sender" else 1024)
            node = start(getattr(kf, role), "127.0.0.1:7700", memory)
            transfer = (node.send if role == "Sender" else node.receive)("request", range(64))
            transfer.wait()
            assert memory == secret
            return transfer.report.path

        def another_user():
            os.setresuid(1001, 1001, 1001)
            take_part("{apart}")

        def own_pid_namespace():
            def inside():
                sh("mount -t proc none /proc")
                take_part("{apart}")
            assert ctypes.CDLL(None).unshare(0x20000000 | 0x20000) == 0  # processes and mounts
            forked(inside)()

        join = forked({barrier})
        if {barrier} is another_user:
            os.setresuid(1002, 1002, 1002)
        with kf.Coordinator("127.0.0.1:7700"):
            path = take_part("Receiver" if "{apart}" == "Sender" else "Sender")
            assert path == "tls", path
            join()
    """
    run(program, isolated=True)
