"""Token files with several tokens, which change while the fleet runs."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvferry as kf
from cluster import WAIT_S, Cluster, Pair, failure_of, free_address, http_get, until
from oracle import Pool
from shapes import MHA, plain


def save(file, tokens):
    """As Kubernetes changes a secret: by pointing a link elsewhere."""
    content, link = file.with_name(f"{file.name} with {tokens}"), file.with_name("link")
    content.write_text(tokens.replace(" ", "\n"))
    link.symlink_to(content)
    link.replace(file)
    return file


def hand_over(sender, receiver, request):
    for transfer in sender.send(request, range(16)), receiver.receive(request, range(16)):
        transfer.wait(WAIT_S)


@pytest.mark.parametrize(
    ("coordinators", "senders", "receivers"), [("a b", "b c", "c a"), ("x y z", "p q z", "r s q y")]
)
def test_one_token_in_common_is_enough_in_any_place(tmp_path, coordinators, senders, receivers):
    table = free_address()
    with Cluster(token_file=save(tmp_path / "c", coordinators), metrics=table) as cluster:
        sender = cluster.sender(Pool(plain(MHA)), token_file=save(tmp_path / "s", senders))
        receiver = cluster.receiver(Pool(plain(MHA)), token_file=save(tmp_path / "r", receivers))
        hand_over(sender, receiver, "request")
        until(lambda: '{state="ready"} 2\n' in http_get(table, "/metrics")[1])
        assert '{state="refused"} 0\n' in (page := http_get(table, "/metrics")[1])
        assert f"\nkvferry_tokens {len(coordinators.split())}\n" in page

        stranger = cluster.receiver(Pool(plain(MHA)), token_file=save(tmp_path / "x", "m n"))
        assert "the tokens differ" in str(failure_of(stranger.receive("other", [0])))


def test_a_rotation_under_load_fails_no_transfer_and_then_shuts_the_old_token_out(tmp_path):
    files = [save(tmp_path / name, "old") for name in ("coordinator", "sender", "receiver")]
    with Cluster(token_file=files[0]) as cluster, ThreadPoolExecutor(1) as thread:
        pair = Pair(cluster, token_file=files[1], transport="tcp", lease=WAIT_S)
        pair.receiver.close()
        pair.receiver = cluster.receiver(pair.target, token_file=files[2], lease=WAIT_S)
        laggard = cluster.receiver(Pool(plain(MHA)), token="old", metrics=(page := free_address()))
        hand_over(pair.sender, laggard, "of the laggard")
        stop, moved = threading.Event(), []

        def load():
            while not stop.wait(0.002):
                moved.append(pair.move(f"load-{len(moved)}"))

        def admit(number, **token):
            with cluster.receiver(Pool(plain(MHA)), **token) as newcomer:
                hand_over(pair.sender, newcomer, f"newcomer-{number}")

        loading = thread.submit(load)
        try:
            for step, (tokens, file) in enumerate(itertools.product(["old new", "new"], files)):
                save(file, tokens)
                admit(step, token_file=files[2])
                before = len(moved)
                until(lambda before=before: len(moved) > before + 5 or loading.done())
            admit("last", token="new")

            until(lambda: http_get(page, "/readyz")[1].startswith("refused"))
            # Its link to the sender needs no coordinator, and must be closed too.
            offers = (f"secret-{number}" for number in itertools.count())

            def is_shut_out():
                request = next(offers)
                outgoing = pair.sender.send(request, range(100, 116), timeout=1)
                incoming = laggard.receive(request, range(16), sender=name, timeout=1)
                until(lambda: incoming.state is not kf.State.PENDING)
                outgoing.cancel(wait=True)
                return incoming.error is not None and incoming.error.code is kf.ErrorCode.REFUSED

            name = moved[0].peer
            until(is_shut_out)
            assert is_shut_out()
            before = len(moved)
            until(lambda: len(moved) > before + 5 or loading.done())
        finally:
            stop.set()
        loading.result()


def test_a_quiet_link_gains_no_time_after_its_token_is_removed(tmp_path):
    file = save(tmp_path / "token", "old")
    with Cluster(token="old") as cluster:
        sender = cluster.sender(Pool(plain(MHA)), token_file=file, instance="p", lease=600)
        laggard = cluster.receiver(Pool(plain(MHA)), token="old", lease=600)
        hand_over(sender, laggard, "before")
        outgoing = sender.send("secret", range(16))
        save(file, "new")
        time.sleep(5)  # a second to read the file, and three of grace
        assert (
            failure_of(laggard.receive("secret", range(16), sender="p")).code
            is kf.ErrorCode.REFUSED
        )
        assert outgoing.report.payload_bytes == 0


@pytest.mark.parametrize(("text", "cause"), [("", "is empty"), ("# rendered by", "begins with #")])
def test_a_file_that_has_become_unusable_changes_nothing(
    tmp_path, caplog, monkeypatch, text, cause
):
    monkeypatch.delenv("KVFERRY_LOG", raising=False)
    file = save(tmp_path / "token", "ours")
    with Cluster(token_file=file) as cluster:
        file.write_text(text)
        Pair(cluster, token="ours").move()
    assert sum(cause in line and "that it held before" in line for line in caplog.messages) == 1


def test_a_file_that_is_named_wins_over_the_environment_but_not_over_a_token(tmp_path, monkeypatch):
    file = save(tmp_path / "token", "ours")
    with pytest.raises(ValueError, match="not both"):
        kf.Coordinator(token="ours", token_file=file)
    monkeypatch.setenv("KVFERRY_TOKEN", "theirs")
    with Cluster(token_file=str(file)) as cluster:
        Pair(cluster, token="ours").move()
