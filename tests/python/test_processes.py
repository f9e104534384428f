"""A node among other users, and in a process that forks, handles signals or runs out of memory."""

from programs import needs_root, run


@needs_root
def test_without_a_token_only_the_same_user_gets_in():
    run("""
        def stranger():
            os.setuid(12345)
            for options in ({}, {"insecure": True}):
                receiver = start(kf.Receiver, address, transport="mapped", **options)
                error = error_of(receiver.receive("request", range(64)).wait)
                assert error.code is kf.ErrorCode.REFUSED and "different users" in str(error), error
                receiver.cancel("request")
                time.sleep(0.1)

        secret, target = bytearray(os.urandom(1024)), bytearray(1024)
        coordinator = kf.Coordinator()
        address = coordinator.address
        outgoing = start(kf.Sender, address, secret).send("request", range(64))
        forked(stranger)()

        program = os.open(os.path.join(os.path.dirname(kf.__file__), "bin/kvferry"), os.O_RDONLY)
        status = subprocess.run(
            [f"/proc/self/fd/{program}", "status", "--coordinator", address],
            user=12345, pass_fds=[program], capture_output=True, text=True,
        )
        assert "different users" in status.stderr and "request" not in status.stdout, status

        start(kf.Receiver, address, target).receive("request", range(64)).wait(20)
        assert target == secret
    """)


@needs_root
def test_a_node_does_not_trust_another_users_coordinator():
    run("""
        def squat():
            os.setuid(12345)
            with kf.Coordinator(insecure=True) as coordinator:
                os.write(tell, coordinator.address.encode())
                os.read(wait, 1)

        (hear, tell), (wait, release) = os.pipe(), os.pipe()
        join = forked(squat)
        sender = start(kf.Sender, os.read(hear, 100).decode())
        error = error_of(sender.send("request", range(64)).wait)
        assert error.code is kf.ErrorCode.REFUSED, error
        os.write(release, b"x")
        join()
    """)


def test_a_forked_child_keeps_no_port_and_hides_no_death():
    run("""
        import socket

        def free_address():
            with socket.create_server(("127.0.0.1", 0)) as probe:
                return f"127.0.0.1:{probe.getsockname()[1]}"

        def prefill():
            ports = dict(listen=free_address(), metrics=free_address())
            sender = start(kf.Sender, coordinator.address, lease=30, **ports)
            forked(lambda: os.close(release) or os.read(wait, 1))
            sender.close()
            sender = start(kf.Sender, coordinator.address, lease=30, **ports)
            sender.send("first", range(8)).wait(20)
            outgoing = sender.open("second", 8)
            while outgoing.skip_tokens is None:
                time.sleep(0.01)
            forked(lambda: os.close(release) or os.read(wait, 1))
            os._exit(0)

        coordinator, (wait, release) = kf.Coordinator(), os.pipe()
        join = forked(prefill)
        receiver = start(kf.Receiver, coordinator.address, lease=30)
        receiver.receive("first", range(8)).wait(20)
        error = error_of(lambda: receiver.receive("second", range(8)).wait(10))
        assert getattr(error, "code", None) is kf.ErrorCode.PEER_LOST, error
        join()
    """)


def test_a_forked_child_is_refused_where_it_would_hang():
    run("""
        def child():
            for call in (incoming.wait, incoming.cancel, receiver.poll, lambda: incoming.state):
                assert "forked child" in str(error_of(call))
            assert "request" in repr(incoming)
            own = start(kf.Receiver, coordinator.address, memory)
            own.receive("the child's", range(8)).cancel(wait=True)

        coordinator, memory = kf.Coordinator(), bytearray(1024)
        receiver = start(kf.Receiver, coordinator.address, memory)
        incoming = receiver.receive("request", range(8))
        forked(child)()
    """)


def test_signals_are_left_to_the_programs_own_threads():
    run("""
        import logging

        lines, handled = [], []
        handler = logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        logging.getLogger("kvferry").addHandler(handler)
        logging.getLogger("kvferry").setLevel(logging.INFO)
        signal.signal(signal.SIGUSR1, lambda *_: handled.append(True))
        coordinator = kf.Coordinator()
        sender = start(kf.Sender, coordinator.address)
        error_of(sender.send("first", range(8), timeout=0.1).wait)

        for thread in os.listdir("/proc/self/task"):
            os.kill(int(thread), signal.SIGUSR1)
            time.sleep(0.02)
        # With the main thread deaf too, a signal must wait for it, and not end the process.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        error_of(sender.send("second", range(8), timeout=0.1).wait)
        assert signal.sigtimedwait([signal.SIGTERM], 5) is not None
        sender.close()
        assert handled and any("second" in line for line in lines), lines
    """)


def test_running_out_of_memory_is_an_error_that_passes():
    run("""
        import resource

        coordinator = kf.Coordinator()
        sender, receiver = (start(t, coordinator.address) for t in (kf.Sender, kf.Receiver))
        payload = bytes(1 << 20)

        def hand_over(request):
            sender.send(request, [], payload=payload)
            receiver.receive(request, []).wait(20)

        hand_over("before")
        with open("/proc/self/statm") as pages:
            limit = int(pages.read().split()[0]) * 4096 + (400 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        offers = []
        error = error_of(lambda: [
            offers.append(sender.send(str(n), [], payload=payload)) for n in range(2000)
        ])
        assert isinstance(error, MemoryError) and len(offers) > 200, (error, len(offers))

        for incoming in [receiver.receive(offer.request_id, []) for offer in offers]:
            try:
                incoming.wait(20)
            except kf.TransferError as error:
                assert "memory" in str(error), error
        for offer in offers:
            offer.cancel(wait=True)
        hand_over("after")
    """)
