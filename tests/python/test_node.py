"""A rank that both sends and receives."""

import os

import kvferry as kf
from cluster import STAGING_BYTES, WAIT_S, until
from oracle import Place, Pool
from shapes import MHA, plain


def sockets_and_threads():
    targets = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    return sum("socket:" in target for target in targets), len(os.listdir("/proc/self/task"))


def test_a_request_goes_there_and_back_over_one_link(cluster, device):
    pools = [Pool(plain(MHA), Place(device=device)) for _ in range(2)]
    pools[0].write("there", range(50))
    pools[1].write("back", range(100, 150))
    pools[1].expect("there", range(50))
    pools[0].expect("back", range(100, 150))
    options = {"transport": "mapped", "staging_bytes": STAGING_BYTES}
    before = sockets_and_threads()
    a, b = (
        cluster.enter_context(kf.Node(pool.cache, cluster.coordinator.address, "m", **options))
        for pool in pools
    )

    there, back = a.send("there", range(50)), b.open("back", 50)
    arriving = b.receive("there", range(50)), a.receive("back", range(100, 150))
    back.push(range(100, 150))
    for transfer in arriving:
        transfer.wait(WAIT_S)
    assert until(a.poll) == [there]
    assert until(b.poll) == [back]
    for pool in pools:
        pool.check()
    if device == "cpu":
        # Two listeners with a spare each, and both ends of three links.
        until(lambda: sockets_and_threads() == (before[0] + 10, before[1] + 2))


def test_a_node_serves_a_sender_and_a_receiver(cluster, pair):
    middle = Pool(plain(MHA))
    node = cluster.enter_context(kf.Node(middle.cache, cluster.coordinator.address, "test"))
    pair.prepare("request", range(20), range(40, 60))
    pair.sender.send("first hop", range(20))
    node.receive("first hop", range(100, 120)).wait(WAIT_S)
    node.send("second hop", range(100, 120))
    pair.receiver.receive("second hop", range(40, 60)).wait(WAIT_S)
    pair.target.check()
