"""A router calls both servers at once. The toy model checks the cache, as in test_connector.py."""

import copy
import random
import time

import pytest
import torch
from vllm.v1.engine import FinishReason

import kvferry as kf
from engine import PROMPT, call_both, computed_by, outcomes, overlap, run
from kvferry.vllm import _offers

CHUNK = 64
EVERY_MODEL = pytest.mark.parametrize(
    "model",
    [
        {"model": "full"},
        {"model": "full", "whole_graphs": True, "prefix_caching": False},
        {"model": "window"},
        {"model": "mamba"},
        {"model": "tiled", "backend": "CPU_ATTN", "layout": "LBHNC"},
    ],
    ids=lambda shape: "-".join(map(str, shape.values())),
)


@pytest.fixture(autouse=True)
def layer_by_layer(monkeypatch):
    monkeypatch.setattr(_offers, "_LEAST_ROWS_OF_A_PUSH", CHUNK)


def arrived(d, layer):
    """How many of the leading tokens are in whole blocks of that layer, which began as NaN."""
    tensor = d.workers[0].tensors[layer.name]
    (blocks, *_) = d.scheduler.kv_cache_manager.get_block_ids("d")
    return 16 * sum(bool(torch.isfinite(tensor[block]).all()) for block in blocks)


@pytest.mark.parametrize(
    "model", [{"whole_graphs": True}, {"model": "tiled", "backend": "CPU_ATTN", "layout": "LBHNC"}]
)
def test_a_chunk_arrives_before_the_next_is_computed(start, model):
    p, d = start("kv_producer", **model), start("kv_consumer", **model)
    call_both(p, d)
    p.step()
    d.step()
    run(d, until=lambda: arrived(d, d.workers[0].layers[-1]) == CHUNK)
    assert p.computed_tokens["p"] == CHUNK
    assert computed_by(d, p) == 1


def test_a_layer_arrives_before_the_next_is_computed(start):
    p, d = start("kv_producer"), start("kv_consumer")
    seen = []

    def wait_for(layer):
        run(d, until=lambda: arrived(d, layer) == CHUNK)
        seen.append([arrived(d, each) for each in d.workers[0].layers])

    call_both(p, d)
    d.step()
    p.after_layer = wait_for
    p.step()
    assert seen == [[CHUNK] * n + [0] * (4 - n) for n in (1, 2, 3, 4)]
    p.after_layer = lambda layer: None
    assert computed_by(d, p) == 1


def test_a_receiver_that_reads_the_pool_itself_gets_fewer_pushes(start, monkeypatch):
    monkeypatch.setattr(_offers, "_DIRECT_PATH", "mapped/host")
    p, d = start("kv_producer"), start("kv_consumer")
    assert overlap(p, d, range(50), name=0) == 1
    run(p, until=lambda: p.idle)
    pushes, push = [], kf.Outgoing.push

    def noting(transfer, slots, first, layers, **options):
        pushes.append(list(layers))
        push(transfer, slots, first, layers, **options)

    monkeypatch.setattr(kf.Outgoing, "push", noting)
    assert overlap(p, d, PROMPT[: CHUNK + 1]) == 1
    assert pushes == [[0, 1, 2], [3]]


def test_the_load_ends_with_no_step_after_the_one_that_wrote_its_blocks(start):
    p, d = start("kv_producer"), start("kv_consumer")
    call_both(p, d, PROMPT[:CHUNK])
    p.step()
    assert computed_by(d) == 1


@EVERY_MODEL
def test_prefill_may_end_before_the_decode_server_is_called(start, model):
    p, d = start("kv_producer", **model), start("kv_consumer", **model)
    call_both(p, d)
    run(p, until=lambda: "p" in p.replies)
    assert computed_by(d, p) == 1


@EVERY_MODEL
def test_prompts_may_share_prefixes_on_either_side(start, model):
    p, d = start("kv_producer", tp=2, **model), start("kv_consumer", **model)
    for name, length in enumerate((33, 48, 49, 49, 100, 97, 65)):
        assert overlap(p, d, PROMPT[:length], name) == 1


@pytest.mark.parametrize(
    ("model", "tokens", "sampled"),
    [({}, 2, 7), ({"model": "mamba"}, 1, None), ({"backend": "SOME_NEW_BACKEND"}, 1, 7)],
    ids=str,
)
def test_prefill_goes_past_its_first_token_only_if_that_leaves_the_offer_alone(
    start, model, tokens, sampled
):
    p, d = start("kv_producer", **model), start("kv_consumer", **model)
    request = p.add("p", PROMPT, {"do_remote_decode": True, "transfer_id": "a"}, max_tokens=2)
    d.add("d", PROMPT, {"do_remote_prefill": True, "transfer_id": "a"}, max_tokens=3)
    assert computed_by(d, p) == 1
    assert request.num_output_tokens == tokens
    assert p.replies["p"].kv_transfer_params.get("sampled_token") == sampled


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_preempted_prefill_keeps_what_it_has_offered(start, prefix_caching):
    p = start("kv_producer", blocks=20, prefix_caching=prefix_caching)
    d = start("kv_consumer")
    call_both(p, d)
    p.step()
    p.scheduler._preempt_request(p.scheduler.running.pop(), time.monotonic())
    pool = p.scheduler.kv_cache_manager.block_pool
    reused = pool.get_new_blocks(p.free_blocks)
    for tensor in p.workers[0].tensors.values():
        tensor[[block.block_id for block in reused]] = 0
    pool.free_blocks(reused)
    run(p, until=lambda: "p" in p.replies)
    assert computed_by(d, p) == 1


def test_an_abort_during_prefill_ends_the_load_at_once(start):
    for steps in (0, 1):
        extra = {"timeout": 600, "host_coordinator": not steps}
        p, d = start("kv_producer", extra, tp=2), start("kv_consumer", {"timeout": 600})
        call_both(p, d, name=steps)
        for _ in range(steps):
            p.step()
        p.abort(f"p{steps}")
        assert computed_by(d, p, request_id=f"d{steps}") is None


def test_a_load_that_has_waited_for_its_offer_ends_when_the_coordinator_dies(start):
    extra = {"timeout": 600}
    p, d = start("kv_producer", extra), start("kv_consumer", extra, policy="recompute")
    call_both(p, d)
    later = time.monotonic() + 1.5
    run(d, until=lambda: time.monotonic() > later)
    assert not d.replies
    p.abort("p")
    p.scheduler.connector._scheduler.close()
    assert computed_by(d) == len(PROMPT)


def test_a_stop_string_that_ends_prefill_leaves_the_offer_standing(start):
    p, d = start("kv_producer"), start("kv_consumer")
    call_both(p, d, PROMPT[:CHUNK])
    p.step()
    p.abort("p")
    p.step()
    assert computed_by(d, p) == 1


def test_a_prompt_that_cannot_be_offered_does_not_keep_the_decode_server_waiting(start):
    extra = {"timeout": 600}
    p = start("kv_producer", extra, model="mamba")
    d = start("kv_consumer", extra, model="mamba", policy="recompute")
    p.add("p", PROMPT, {"do_remote_decode": True, "transfer_id": "a"}, prompt_logprobs=1)
    d.add("d", PROMPT, {"do_remote_prefill": True, "transfer_id": "a"}, max_tokens=3)
    assert computed_by(d, p) == len(PROMPT)


def test_prefill_that_advances_keeps_the_load_open(start):
    extra = {"timeout": 1.5}
    p, d = start("kv_producer", extra), start("kv_consumer", extra)
    call_both(p, d, range(250))
    for _ in range(4):
        later = time.monotonic() + 0.6
        run(d, until=lambda later=later: time.monotonic() > later)
        p.step()
    assert computed_by(d, p) == 1


def test_another_prompt_under_the_same_name_is_refused(start, log):
    p, d = start("kv_producer"), start("kv_consumer")
    p.add("p", [1, *PROMPT[1:]], {"do_remote_decode": True, "transfer_id": "a"})
    d.add("d", PROMPT, {"do_remote_prefill": True, "transfer_id": "a"})
    assert computed_by(d, p) is None
    assert "another prompt" in log.text


def test_choices_that_share_a_name_are_offered_once(start):
    p, d = start("kv_producer"), start("kv_consumer")
    for choice in "abc":
        p.add(choice, PROMPT, {"do_remote_decode": True, "transfer_id": "a"})
        d.add(choice, PROMPT, {"do_remote_prefill": True, "transfer_id": "a"})
    run(p, d, until=lambda: len(d.replies) == 3 and p.idle)
    assert d.computed_tokens == {"a": 1, "b": 4, "c": 4}
    assert outcomes(p) == {"send_done": 1}


@EVERY_MODEL
def test_aborts_on_either_side_at_random_moments_leak_nothing(start, model):
    p = start("kv_producer", tp=2, **model)
    d = start("kv_consumer", tp=2, policy="recompute", **model)
    draw, spared = random.Random(2), set()
    for name in range(30):
        call_both(p, d, PROMPT[: draw.randrange(40)] + [name] * draw.randrange(2, 120), name)
        for _ in range(draw.randrange(8)):
            draw.choice((p, d)).step()
        victims = draw.choice(("", "", "p", "d", "pd"))
        for engine, side in ((p, "p"), (d, "d")):
            if side in victims:
                engine.abort(f"{side}{name}")
        if "d" not in victims:
            spared.add(f"d{name}")
        run(p, d, until=lambda: len(spared - d.replies.keys()) < 4)
    run(p, d, until=lambda: spared <= d.replies.keys(), seconds=120)
    assert {d.replies[name].finish_reason for name in spared} == {FinishReason.LENGTH}
    assert outcomes(d).keys() == {"receive_done", "receive_cancelled"}


@pytest.mark.parametrize("enabled", [True, False])
def test_a_server_says_whether_it_takes_a_first_token(start, model_config, enabled):
    model_config = copy.copy(model_config)
    model_config.enable_trace_replay = enabled
    d = start("kv_consumer", model_config=model_config)
    request = d.add("d", PROMPT, {"describe": True, "first_token": 9})
    run(d, until=lambda: d.replies)
    assert d.replies["d"].kv_transfer_params == {"takes_first_token": enabled}
    assert request.sampling_params.trace_decode_token_ids == ([9] if enabled else None)
