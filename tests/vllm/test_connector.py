"""The connector under vLLM's own factory, scheduler and block manager.

The toy model asserts that all it reads from the cache is right, so a test need only show how many
tokens a server computed itself. The `start` fixture checks that every block comes back.
"""

import json
import logging
import random
import socket
import time

import prometheus_client
import pytest
from vllm.v1.engine import FinishReason
from vllm.v1.request import RequestStatus

import kvferry as kf
import toy_model
from engine import (
    FOR_PREFILL,
    PROMPT,
    decode,
    hand_over,
    outcomes,
    overlap,
    prefill,
    received_bytes,
    run,
)

EVERY_MODEL = pytest.mark.parametrize(
    "model",
    [
        {"model": "full"},
        {"model": "window"},
        {"model": "mamba"},
        {"model": "mamba", "prefix_caching": False},
        {"model": "tiled window", "backend": "CPU_ATTN", "layout": "LBHNC"},
    ],
    ids=lambda shape: "-".join(map(str, shape.values())),
)


@EVERY_MODEL
def test_decode_computes_only_the_last_token_whatever_the_length(start, model):
    p, d = start("kv_producer", **model), start("kv_consumer", **model)
    # Around the edges of blocks, of the window and of a prefill chunk.
    for length in (1, 2, 15, 16, 17, 18, 24, 25, 38, 39, 40, 41, 64, 65, 66, 150):
        assert hand_over(p, d, range(length, 2 * length), name=length) == 1
        assert overlap(p, d, range(length + 400, 2 * length + 400), name=-length) == 1


# Prefix hits


@EVERY_MODEL
def test_a_longer_prompt_follows_one_that_both_sides_have_cached(start, model):
    p, d = start("kv_producer", **model), start("kv_consumer", **model)
    for length in (33, 48, 49, 49, 100, 97):
        assert hand_over(p, d, PROMPT[:length], name=f"{length}-{len(d.replies)}") == 1


def test_a_prefix_that_decode_holds_does_not_travel(start):
    p, d = start("kv_producer"), start("kv_consumer")
    assert decode(p, d, None, PROMPT[:70], "local") == 70
    assert hand_over(p, d) == 1
    token_bytes = toy_model.LAYERS * toy_model.HEADS * toy_model.HEAD_SIZE * 2 * 2
    assert received_bytes(d) == (99 - 64) * token_bytes


def test_a_full_hit_releases_the_sender_and_is_not_reported(start):
    p, d = start("kv_producer", tp=2), start("kv_consumer")
    decode(p, d, None, request_id="local")
    assert hand_over(p, d, PROMPT[:65]) == 1
    run(p, until=lambda: p.idle)
    assert outcomes(p) == {"send_done": 2}
    assert not d.reports


@pytest.mark.parametrize("model", ["full", "mamba"])
def test_a_request_that_scores_its_prompt_is_computed_whole(start, model):
    p, d = start("kv_producer", model=model), start("kv_consumer", model=model)
    params = prefill(p, prompt_logprobs=1)
    assert p.computed_tokens["p"] == decode(p, d, params, prompt_logprobs=1) == len(PROMPT)


def test_choices_that_share_one_id_load_once(start):
    p, d = start("kv_producer"), start("kv_consumer")
    params = prefill(p)
    for choice in "abc":
        d.add(choice, PROMPT, params)
    run(p, d, until=lambda: len(d.replies) == 3)
    assert d.computed_tokens == {"a": 1, "b": 4, "c": 4}
    assert outcomes(d) == {"receive_done": 1}


# Aborts


def test_an_abort_during_prefill_offers_nothing(start):
    p = start("kv_producer")
    p.add("p", PROMPT, dict(FOR_PREFILL))
    p.step()
    p.abort("p")
    run(p, until=lambda: p.idle)
    assert not p.reports


def test_an_abort_before_decode_is_scheduled_frees_prefill_at_once(start):
    p, d = start("kv_producer", tp=2), start("kv_consumer", tp=2)
    # This is also how vLLM's front end reports a request that it has turned down.
    d.add("d", [0], prefill(p))
    d.abort("d")
    run(p, d, until=lambda: p.idle)
    assert outcomes(p) == {"send_cancelled": 2}
    assert not d.reports


def test_an_abort_during_the_load_keeps_the_blocks_until_every_rank_has_stopped(start):
    p, d = start("kv_producer"), start("kv_consumer", tp=2)
    request = d.add("d", PROMPT, prefill(p))
    d.step()  # prefill has not stepped since it finished, so it has yet to offer
    assert request.status is RequestStatus.WAITING_FOR_REMOTE_KVS
    free = d.free_blocks
    d.abort("d")
    assert d.free_blocks == free
    run(d, until=lambda: d.idle)
    assert outcomes(d) == {"receive_cancelled": 2}


@EVERY_MODEL
def test_aborts_and_preemptions_at_random_moments_leak_nothing(start, model):
    p = start("kv_producer", tp=2, **model)
    d = start("kv_consumer", tp=2, blocks=40, policy="recompute", **model)
    draw, spared = random.Random(1), set()
    for number in range(30):
        prompt = PROMPT[: draw.randrange(40)] + [number] * draw.randrange(2, 60)
        d.add(f"d{number}", prompt, prefill(p, prompt, f"p{number}"), max_tokens=40)
        for _ in range(draw.randrange(5)):
            draw.choice((p, d, d)).step()
        if draw.random() < 0.5:
            d.abort(f"d{number}")
        else:
            spared.add(f"d{number}")
    run(p, d, until=lambda: spared <= d.replies.keys(), seconds=120)
    assert {d.replies[name].finish_reason for name in spared} == {FinishReason.LENGTH}
    assert outcomes(d).keys() <= {"receive_done", "receive_cancelled"}


# Deadlines and load errors


def test_an_offer_that_nobody_takes_expires(start):
    p = start("kv_producer", {"timeout": 0.2})
    prefill(p)
    assert not p.idle
    run(p, until=lambda: p.idle)
    assert outcomes(p) == {"send_timeout": 1}


def test_an_offer_outlives_its_timeout_while_decode_has_the_request_queued(start):
    p = start("kv_producer", {"timeout": 1.5})
    d = start("kv_consumer", {"timeout": 1.5}, blocks=20)
    pool = d.scheduler.kv_cache_manager.block_pool
    taken = pool.get_new_blocks(d.free_blocks)
    d.add("d", PROMPT, prefill(p))
    later = time.monotonic() + 4
    run(p, d, until=lambda: time.monotonic() > later)
    assert not d.computed_tokens
    pool.free_blocks(taken)
    run(p, d, until=lambda: "d" in d.replies)
    assert d.computed_tokens["d"] == 1


@EVERY_MODEL
@pytest.mark.parametrize(("policy", "computed"), [("fail", None), ("recompute", len(PROMPT))])
def test_a_load_error_follows_the_policy(start, model, policy, computed):
    p = start("kv_producer", {"timeout": 0.05}, **model)
    d = start("kv_consumer", tp=2, policy=policy, **model)
    params = prefill(p)
    run(p, until=lambda: p.idle)
    assert decode(p, d, params) == computed
    # So short a time may not be enough to reach the coordinator.
    assert outcomes(d) in ({"receive_timeout": 2}, {"receive_unreachable": 2})


def test_the_loss_of_one_prefill_rank_fails_the_load_on_all(start):
    p, d = start("kv_producer", tp=2), start("kv_consumer", tp=2, policy="recompute")
    params = prefill(p)
    p.step()
    p.workers[1].connector.shutdown()
    assert decode(p, d, params) == len(PROMPT)


@pytest.mark.parametrize("hosts_coordinator", [True, False])
@pytest.mark.parametrize("have_met", [True, False])
@pytest.mark.parametrize("in_turn", [True, False])
def test_a_load_from_a_dead_server_does_not_wait_for_its_timeout(
    start, hosts_coordinator, have_met, in_turn
):
    with kf.Coordinator() as coordinator:
        extra = {"timeout": 600} | (
            {} if hosts_coordinator else {"coordinator": coordinator.address}
        )
        p, d = start("kv_producer", extra), start("kv_consumer", extra, policy="recompute")
        if have_met:
            assert hand_over(p, d, range(50), name=0) == 1
        if in_turn:
            params = prefill(p)
        else:
            params = {"do_remote_prefill": True, "transfer_id": "a"}
            p.add("p", PROMPT, {"do_remote_decode": True, "transfer_id": "a"})
            run(p, until=lambda: "p" in p.replies)
        later = time.monotonic() + 0.2
        run(p, until=lambda: time.monotonic() > later)
        p.close()
        assert decode(d, d, params) == len(PROMPT)


def test_a_server_that_is_ready_before_the_coordinators_warns_of_nothing(start, log):
    log.set_level(logging.INFO, "vllm.kvferry")
    d = start("kv_consumer")
    run(d, until=lambda: "cannot reach the coordinator" in log.text)
    assert hand_over(start("kv_producer"), d, [1, 2, 3]) == 1
    assert {record.levelname for record in log.records if "kvferry" in record.name} == {"INFO"}


def test_a_slow_load_is_not_taken_for_a_dead_server(start):
    p, d = start("kv_producer"), start("kv_consumer")
    d.add("d", PROMPT, prefill(p))
    later = time.monotonic() + 1.5
    run(d, until=lambda: time.monotonic() > later)
    run(p, d, until=lambda: "d" in d.replies)
    assert outcomes(d) == {"receive_done": 1}


# What clients may send


def test_the_kv_of_another_prompt_is_neither_used_nor_cached(start, log):
    p, d = start("kv_producer"), start("kv_consumer")
    assert decode(p, d, prefill(p, [1, *PROMPT[1:]])) is None
    assert "another prompt" in log.text
    assert decode(p, d, None, request_id="again") == len(PROMPT)


def test_an_address_in_the_parameters_is_not_dialled(start):
    p, d = start("kv_producer"), start("kv_consumer")
    with socket.create_server(("127.0.0.1", 0)) as bystander:
        host, port = bystander.getsockname()
        params = {"remote_host": host, "remote_port": port, "coordinator": f"{host}:{port}"}
        assert decode(p, d, prefill(p) | params) == 1
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()


@pytest.mark.parametrize(
    "transfer_id", [None, 5, ["a"], "", "cmpl-1", "\ud800", "a" * 5000], ids=type
)
def test_parameters_from_elsewhere_make_a_local_prefill(start, log, transfer_id):
    d = start("kv_consumer")
    params = {"do_remote_prefill": True, "remote_request_id": transfer_id}
    assert decode(d, d, params) == len(PROMPT)
    assert "kvferry did not write them" in log.text


def test_a_server_ignores_the_role_that_it_does_not_have(start):
    p, d = start("kv_producer"), start("kv_consumer")
    assert prefill(d, range(50)) is None
    params = prefill(p)
    assert decode(p, p, params, range(300, 400)) == 100
    assert decode(p, d, params) == 1


# Deployment


def test_a_fleet_shares_a_coordinator_and_any_server_may_take_either_role(start):
    with kf.Coordinator() as coordinator:
        extra = {"coordinator": coordinator.address}
        fleet = [start("kv_both", extra, tp=tp) for tp in (1, 2, 4)]
        for number, (p, d) in enumerate((p, d) for p in fleet for d in fleet if p is not d):
            assert hand_over(p, d, [number, *PROMPT], name=number) == 1


def test_the_decode_server_may_host_the_coordinator(start):
    d = start("kv_consumer", {"host_coordinator": True})
    assert hand_over(start("kv_producer", {"host_coordinator": False}), d) == 1


@pytest.mark.parametrize("model", ["full", "mamba"])
def test_another_connector_may_share_the_server(start, model):
    beside = {
        "kv_connector": "SavingConnector",
        "kv_connector_module_path": "saving_connector",
        "kv_role": "kv_both",
    }
    p, d = (
        start(role, tp=2, model=model, beside=beside) for role in ("kv_producer", "kv_consumer")
    )
    assert hand_over(p, d) == 1
    assert overlap(p, d, PROMPT[::-1], name=2) == 1
    assert d.stats.reduce()["KvFerryConnector"]["receive_done"] == 4


def test_options_reach_the_engine(start):
    options = {"transport": "ucx", "checksum": True, "compression": "on", "token": "a" * 32}
    p, d = start("kv_producer", options), start("kv_consumer", options)
    assert hand_over(p, d) == 1
    stranger = start("kv_consumer", {"token": "b" * 32, "timeout": 0.5})
    params = prefill(p, request_id="second")
    assert decode(p, stranger, params) is None
    assert decode(p, d, params, request_id="second") is not None


def test_nccl_is_refused(start):
    with pytest.raises(ValueError, match="deadlock"):
        start("kv_producer", {"transport": "nccl"})


def test_statistics_sum_the_ranks_and_become_metrics(start):
    p, d = start("kv_producer"), start("kv_consumer", tp=2)
    hand_over(p, d)
    assert d.stats.reduce()["receive_mib"] == round(99 * 512 / 2**20, 3)
    assert d.stats.reduce()["receive_path"] == "mapped/host"

    kinds = (prometheus_client.Gauge, prometheus_client.Counter, prometheus_client.Histogram)
    metrics = d.scheduler.connector.build_prom_metrics(
        d.scheduler.vllm_config, {kind: kind for kind in kinds}, ["engine"], {0: ["0"]}
    )
    metrics.observe(json.loads(json.dumps(d.stats.data)))
    value = prometheus_client.REGISTRY.get_sample_value
    labels = {"engine": "0", "direction": "receive"}
    assert value("vllm:kvferry_bytes_total", labels | {"path": "mapped/host"}) == 99 * 512
    assert value("vllm:kvferry_transfers_total", labels | {"outcome": "done"}) == 2
    assert value("vllm:kvferry_transfer_seconds_count", labels | {"path": "mapped/host"}) == 2


@pytest.mark.parametrize(
    ("transport", "access"),
    [
        ("auto", "LEGACY_IPC"),
        ("mapped", "LEGACY_IPC"),
        ("ucx", "IN_PROCESS"),
        ("tcp", "IN_PROCESS"),
    ],
)
def test_only_mapped_memory_rules_out_the_extensible_cache(start, transport, access):
    p, d = (start(role, {"transport": transport}) for role in ("kv_producer", "kv_consumer"))
    assert p.scheduler.vllm_config.kv_transfer_config.kv_cache_access().name == access
    assert hand_over(p, d) == 1
