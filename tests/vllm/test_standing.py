"""A prompt's offer stands for retries and for other choices, until the last of them has loaded."""

import random
import time

import pytest

from engine import PROMPT, computed_by, decode, outcomes, run
from test_overlap import EVERY_MODEL

# Nothing here may have to expire.
LONG = {"timeout": 600}
NAME = {"transfer_id": "a", "standing": True}
FOR_PREFILL, FOR_DECODE = {"do_remote_decode": True, **NAME}, {"do_remote_prefill": True, **NAME}


def offer(p, params=FOR_PREFILL):
    p.add("p", PROMPT, params)
    run(p, until=lambda: "p" in p.replies)
    return p.replies["p"].kv_transfer_params


def stands(p, params):
    name = f"question {time.monotonic()}"
    p.add(name, [0], {"describe": True, "remote_request_id": params["remote_request_id"]})
    run(p, until=lambda: name in p.replies)
    return p.replies[name].kv_transfer_params.get("standing", False)


def idle_for(seconds, *engines):
    later = time.monotonic() + seconds
    run(*engines, until=lambda: time.monotonic() > later)


def turn_down(d, params):
    d.add(name := f"refused {time.monotonic()}", [0], params)
    d.abort(name)
    d.step()


@EVERY_MODEL
def test_a_request_that_runs_ends_its_offer(start, model):
    p, d = start("kv_producer", LONG, tp=2, **model), start("kv_consumer", LONG, **model)
    params = offer(p)
    assert stands(p, params)
    assert decode(p, d, FOR_DECODE) == 1
    run(p, until=lambda: p.idle)
    assert not stands(p, params)
    assert outcomes(p) == {"send_done": 2}


@EVERY_MODEL
@pytest.mark.parametrize("fault", ["turns it down", "dies during prefill"])
def test_another_decode_server_takes_the_same_offer(start, model, fault):
    p = start("kv_producer", LONG, tp=2, **model)
    first, second = (start("kv_consumer", LONG, tp=tp, **model) for tp in (1, 2))
    p.add("p", PROMPT, FOR_PREFILL)
    if fault == "turns it down":
        turn_down(first, FOR_DECODE)
    else:
        first.add("d", PROMPT, FOR_DECODE)
        p.step()
        idle_for(0.1, first)
        first.workers[0].connector.shutdown()
    run(p, until=lambda: "p" in p.replies)
    idle_for(0.1, p)
    params, computed = p.replies["p"].kv_transfer_params, p.computed_tokens["p"]
    assert stands(p, params)
    assert decode(p, second, params | {"retry": True}) == 1
    assert p.computed_tokens["p"] == computed


def test_a_load_that_fails_leaves_the_offer_for_the_same_server_too(start):
    p, d = start("kv_producer", LONG), start("kv_consumer", LONG)
    params = offer(p)
    assert decode(p, d, params, [1, *PROMPT[1:]], "another prompt") is None
    assert decode(p, d, params | {"retry": True}) == 1


@pytest.mark.parametrize("routed", [True, False])
def test_a_router_releases_an_offer_that_nobody_will_take(start, routed):
    p, d = start("kv_producer", LONG, tp=2), start("kv_consumer", LONG)
    params = offer(p, FOR_PREFILL if routed else {"do_remote_decode": True, "standing": True})
    turn_down(d, params)
    idle_for(0.1, p)
    assert stands(p, params)
    turn_down(d, params | {"release": True})
    run(p, until=lambda: p.idle)


def test_it_expires_unless_a_decode_server_has_the_request_queued(start):
    extra = {"timeout": 1}
    p, d = start("kv_producer", extra), start("kv_consumer", extra, blocks=20)
    params, pool = offer(p), d.scheduler.kv_cache_manager.block_pool
    taken = pool.get_new_blocks(d.free_blocks)
    d.add("d", PROMPT, params | {"retry": True})
    idle_for(2, p, d)
    assert stands(p, params)
    d.abort("d")
    pool.free_blocks(taken)
    run(p, d, until=lambda: p.idle)


@pytest.mark.parametrize(
    ("model", "computed", "loads"),
    [({}, [1, 4, 4], 1), ({"prefix_caching": False}, [1, 1, 1], 3)],
    ids=str,
)
def test_choices_fetch_what_the_prefix_cache_does_not_give_them(start, model, computed, loads):
    p, d = start("kv_producer", LONG, **model), start("kv_consumer", LONG, **model)
    p.add("p", PROMPT, FOR_PREFILL)
    for choice in "abc":
        d.add(choice, PROMPT, FOR_DECODE | {"choices": 3})
    run(p, d, until=lambda: len(d.replies) == 3 and p.idle)
    assert [d.computed_tokens[choice] for choice in "abc"] == computed
    assert outcomes(d) == {"receive_done": loads}


@EVERY_MODEL
@pytest.mark.parametrize("ranks", [(0, 1), (1, 2)], ids=str)
def test_choices_may_be_spread_over_data_parallel_engines(start, model, ranks):
    p = start("kv_producer", LONG, **model)
    engines = [start("kv_consumer", LONG, dp_index=rank, **model) for rank in ranks]
    params = offer(p)
    for d in engines:
        d.add("d", PROMPT, params | {"choices": 2}, max_tokens=3)
        d.step()
    assert [computed_by(d, p) for d in engines] == [1, 1]
    turn_down(engines[0], FOR_DECODE | {"release": True})


def test_a_choice_on_another_engine_does_not_wait_out_the_timeout_of_a_dead_server(start):
    p, d = start("kv_producer", LONG), start("kv_consumer", LONG, dp_index=1, policy="recompute")
    offer(p)
    p.workers[0].connector.shutdown()
    assert decode(d, d, FOR_DECODE | {"choices": 2}) == len(PROMPT)


def test_choices_do_not_each_wait_for_an_offer_that_is_gone(start):
    p = start("kv_producer", LONG)
    d = start("kv_consumer", LONG, policy="recompute", prefix_caching=False)
    p.add("p", PROMPT, FOR_PREFILL)
    p.abort("p")
    for choice in "abc":
        d.add(choice, PROMPT, FOR_DECODE | {"choices": 3})
    run(p, d, until=lambda: len(d.replies) == 3)
    assert outcomes(d) == {"receive_cancelled": 1}


@EVERY_MODEL
def test_aborts_and_releases_at_random_moments_leak_nothing(start, model):
    p = start("kv_producer", LONG, tp=2, **model)
    d = start("kv_consumer", LONG, tp=2, policy="recompute", **model)
    draw = random.Random(3)
    for name in range(20):
        prompt = PROMPT[: draw.randrange(40)] + [name] * draw.randrange(2, 120)
        params = FOR_DECODE | {"transfer_id": f"t{name}", "choices": 2}
        p.add(f"p{name}", prompt, FOR_PREFILL | {"transfer_id": f"t{name}"})
        choices = [d.add(f"{choice}{name}", prompt, params) for choice in "ab"]
        for _ in range(draw.randrange(12)):
            draw.choice((p, d)).step()
            time.sleep(0.001)
        victims = draw.choice(("", "p", "d", "pd"))
        if "p" in victims:
            p.abort(f"p{name}")
        if "d" in victims:
            d.abort([request.request_id for request in choices])
            turn_down(d, params | {"release": True})
        run(p, d, until=lambda choices=choices: all(r.is_finished() for r in choices))
    run(p, d, until=lambda: p.idle and d.idle)
    assert outcomes(d)["receive_done"]
