"""What the connectors share, and the parts of SGLang's that need no SGLang."""

import contextlib
import json
import re
import subprocess
import sys
import time
import types

import pytest
import torch

import kvferry as kf
from cluster import free_address, http_get, until
from kvferry._serving import handover, tag
from kvferry._serving.options import Options
from kvferry._serving.watch import CoordinatorWatch
from kvferry.sglang import _links
from kvferry.sglang._requests import TransferIds


class User:
    pass


def caches():
    return {"0": kf.KvCache([torch.zeros(8, 4)], "slot dim")}


def options(coordinator):
    return {"coordinator": coordinator, "model": "m", "transport": "tcp", "staging_bytes": 1 << 20}


def test_the_plugins_module_imports_no_engine():
    check = "import kvferry.sglang, sys; assert not {'sglang', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True, timeout=60)


def test_a_hosted_coordinator_has_the_token_file_of_its_servers_nodes(tmp_path):
    (tmp_path / "token").write_text("ours")
    given = {"token_file": str(tmp_path / "token"), "model": "m"}
    read = Options.read(given, "the test", {"coordinator": free_address()}, only_sends=True)
    with (
        read.start_coordinator(),
        kf.Sender(caches(), model="m", **read.of_node(0)) as sender,
        kf.Receiver(caches(), model="m", **read.of_node(1)) as receiver,
    ):
        sender.send("r", {"0": [0]})
        incoming = receiver.receive("r", {"0": [0]})
        incoming.wait(10)
        assert incoming.report.payload_bytes == 16


def test_a_digest_shows_where_each_of_its_parts_ends():
    unlike = [([1], b"ab"), ([1], b"a", b"b"), ([1],), ([1, 0],), ([1], bytes(8)), ([1], b"")]
    assert len({handover.digest(*parts) for parts in unlike}) == len(unlike)


def test_a_first_token_travels_beside_the_digest_and_cannot_stand_for_it():
    ours, other = (handover.payload([handover.digest([token])]) for token in (1, 2))
    theirs = handover.payload([handover.digest([1])], first_token={"id": 7, "also": other.decode()})
    assert handover.agree(ours, theirs)
    assert not handover.agree(other, theirs)
    assert (handover.first_token_in(theirs)["id"], handover.first_token_in(ours)) == (7, None)


def test_the_tag_shows_the_rotary_convention():
    def rotary(*kinds):
        modules = [types.SimpleNamespace(is_neox_style=n, rotary_dim=d) for n, d in kinds]
        return tag.of_rotary([torch.nn.Identity(), *modules], types.SimpleNamespace(world_size=1))

    assert rotary((True, 64), (True, 64)) == rotary((True, 64))
    assert len({rotary(), rotary((True, 64)), rotary((False, 64)), rotary((True, 32))}) == 4


def test_a_watch_tells_a_reservation_only_of_what_came_after_its_start():
    with (
        kf.Coordinator() as coordinator,
        kf.Receiver(caches(), **options(coordinator.address)) as node,
    ):
        watch, first = CoordinatorWatch(node, ["0"], probe_s=0.2), time.monotonic()
        until(lambda: watch.finding_since(first) is True)
        address = coordinator.address
        coordinator.close()
        second = time.monotonic()
        assert watch.finding_since(second) is None
        until(lambda: watch.finding_since(second) is False)
        with kf.Coordinator(address):
            third = time.monotonic()
            until(lambda: watch.finding_since(third) is True)


def test_a_watchs_probes_count_as_no_failure():
    metrics = free_address()
    with (
        kf.Coordinator() as coordinator,
        kf.Receiver(caches(), **options(coordinator.address), metrics=metrics) as node,
    ):
        watch = CoordinatorWatch(node, ["0"], probe_s=0.2)
        for _ in range(4):
            started = time.monotonic()
            until(lambda started=started: watch.finding_since(started) is True)
        page = http_get(metrics, "/metrics")[1]
        command = ["-m", "kvferry", "status", "--json", "--coordinator", coordinator.address]
        status = json.loads(subprocess.check_output([sys.executable, *command], timeout=60))
    counted = re.findall(r"^kvferry_(\S*transfers_failed_total\S*) [1-9]", page, re.M)
    assert counted == ['transfers_failed_total{cause="cancelled"}']
    assert status["total"]["failed"] == 0
    assert [request["state"] for request in status["requests"]] == ["cancelled"]


def request_in(room, tokens=(1, 2), **params):
    sampling = types.SimpleNamespace(custom_params={"kvferry": params})
    return types.SimpleNamespace(
        bootstrap_room=room,
        origin_input_ids_unpadded=tokens,
        _user_cache_salt=None,
        sampling_params=sampling,
    )


def test_servers_whose_counts_of_a_room_have_parted_agree_again_after_a_failure():
    prefill, decode = servers = TransferIds(), TransferIds()
    prefill.take(request_in(7))
    parted = [server.take(request_in(7)) for server in servers]
    assert parted[0].text != parted[1].text
    prefill.release(parted[0], failed=True)
    decode.release(parted[1], failed=True)
    later = [{server.take(request_in(7)).text for server in servers} for _ in range(2)]
    assert [len(ids) for ids in later] == [1, 1]
    assert later[0] != later[1]


def test_a_count_that_starts_afresh_gives_out_no_id_that_is_still_held():
    ids = TransferIds()
    running, aborted = ids.take(request_in(7)), ids.take(request_in(7))
    ids.release(aborted, failed=True)
    with pytest.raises(ValueError, match="another request has"):
        ids.take(request_in(7))
    ids.release(aborted, failed=True)  # as SGLang both aborts and asks for the failure
    assert ids.take(request_in(7)).text != running.text


def test_a_failure_leaves_other_prompts_counts_and_a_routers_names_alone():
    ids = TransferIds()
    other = ids.take(request_in(7, [3]))
    ids.release(ids.take(request_in(7)), failed=True)
    assert ids.take(request_in(7, [3])).text != other.text
    ids.release(ids.take(request_in(7, transfer_id="name")), failed=True)
    with pytest.raises(ValueError, match="used before"):
        ids.take(request_in(7, transfer_id="name"))


def test_a_decode_rank_keeps_few_nodes_and_closes_only_idle_ones(monkeypatch):
    monkeypatch.setattr(_links, "MOST_LINKS", 2)
    with contextlib.ExitStack() as stack:
        tried, *others = (stack.enter_context(kf.Coordinator()).address for _ in range(4))
        links, users = _links.Links(caches(), options(tried)), [User(), User()]
        first, second = (links.to(*pair) for pair in zip(others, users, strict=False))
        assert links.to(others[0], users[0]) is first
        with pytest.raises(ValueError, match="one coordinator"):
            links.to(others[2], users[0])
        second.users.remove(users[1])
        links.to(others[2], users[0]).node.result(10)
        first.node.result().receive("open", {"0": [1]}).cancel(wait=True)
        with pytest.raises(ValueError, match="closed"):
            second.node.result().receive("closed", {"0": [1]})


def test_a_wrong_option_of_a_decode_rank_shows_at_its_start():
    with pytest.raises(ValueError, match="pigeon"):
        _links.Links(caches(), options("127.0.0.1:1") | {"transport": "pigeon"})
