"""The next turn of a chat fetches what the decode server generated. The toy model always says 7."""

import json
import time

import pytest

from engine import FOR_PREFILL, PROMPT, computed_by, outcomes, run

FIRST, REPLY = PROMPT[:40], [7] * 41
NEXT = FIRST + REPLY + PROMPT[40:60]
HISTORY_S = 3


@pytest.fixture
def pair(start):
    engines = []

    def pair(prefill_side=None, decode_side=None, **both):
        p = start("kv_both", {"host_coordinator": True}, **both, **prefill_side or {})
        extra = {"host_coordinator": False, "history": HISTORY_S}
        engines.append(start("kv_both", extra, **both, **decode_side or {}))
        return p, engines[-1]

    yield pair
    # An idle server does not look for offers that have ended.
    for d in engines:
        deadline = time.monotonic() + 3 * HISTORY_S
        while not d.idle and time.monotonic() < deadline:
            d.add(name := f"tick {time.monotonic()}", [1])
            run(
                d, until=lambda d=d, name=name: name in d.replies and not d.scheduler.has_requests()
            )
            time.sleep(0.1)


def first_turn(d, prompt=FIRST, name="first"):
    d.add(name, prompt, {"keep_history": True}, max_tokens=len(REPLY))
    run(d, until=lambda: name in d.replies and not d.scheduler.has_requests())
    return json.loads(json.dumps(d.replies[name].kv_transfer_params or {}))


def prefilled(p, params, prompt=NEXT, name="p", **options):
    """How many tokens the prefill server computed. Its own offer is left to a cancel."""
    p.add(name, prompt, FOR_PREFILL | params, **options)
    computed = computed_by(p, request_id=name)
    if offer := p.replies[name].kv_transfer_params:
        p.add(f"release {name}", [0], offer)
        p.abort(f"release {name}")
    return computed and computed + 2


@pytest.mark.parametrize("decode_side", [{}, {"tp": 2, "pp": 2, "block_size": 32}], ids=str)
def test_the_next_turn_computes_only_what_is_new_and_hands_it_over(pair, decode_side):
    p, d = pair({"tp": 2}, decode_side)
    routed = {"transfer_id": "next"}
    p.add("p", NEXT, FOR_PREFILL | routed | first_turn(d))
    d.add("d", NEXT, {"do_remote_prefill": True, **routed}, max_tokens=3)
    assert computed_by(d, p) == 1
    assert p.computed_tokens["p"] == 1 + 20


def test_a_reply_that_comes_back_changed_is_fetched_as_far_as_it_is_the_same(pair):
    p, d = pair()
    changed = FIRST + REPLY[:22] + PROMPT[40:80]
    assert prefilled(p, first_turn(d), changed) == len(changed) - 60


def test_another_text_or_salt_fetches_nothing(pair):
    p, d = pair()
    params = first_turn(d)
    assert prefilled(p, params, [1, *NEXT[1:]]) == len(NEXT)
    assert prefilled(p, params, name="salted", salt="other") == len(NEXT)
    assert "receive_done" not in outcomes(p)


def test_forged_marks_put_nothing_in_the_cache(pair, log):
    p, d = pair({"policy": "recompute"}, blocks=256)
    other = [1, *FIRST[1:]]
    params = first_turn(d)
    params["history"]["remote_request_id"] = first_turn(d, other, "other")["history"][
        "remote_request_id"
    ]
    assert prefilled(p, params) == len(NEXT)
    assert "another prompt" in log.text


@pytest.mark.parametrize("marks", [None, 5, "ab", [1], [[[], 1]], [[True, ""], [2**63, ""]], {}])
def test_marks_from_elsewhere_make_a_whole_prefill(pair, marks):
    p, _ = pair()
    history = {"remote_request_id": f"a.kvferry-{'0' * 32}", "marks": marks}
    assert prefilled(p, {"history": history}) == len(NEXT)


def test_a_history_that_is_gone_is_computed_again_long_before_the_timeout(pair):
    p, d = pair({"policy": "recompute"})
    params = first_turn(d)
    params["history"]["remote_request_id"] = f"gone.kvferry-{'0' * 32}"
    assert prefilled(p, params) == len(NEXT)


def test_an_abort_during_a_fetch_leaves_the_offer_to_others(start, pair):
    p, d = pair()
    params = first_turn(d)
    other = start("kv_both", {"host_coordinator": False})
    other.add("p", NEXT, FOR_PREFILL | params)
    other.step()
    other.abort("p")
    run(other, until=lambda: other.idle)
    assert prefilled(p, params) == 1 + 20


def test_histories_take_a_quarter_of_the_pool_at_most(pair):
    _, d = pair(blocks=48)
    kept = [bool(first_turn(d, [n, *FIRST[1:]], str(n))) for n in range(3)]
    assert kept == [True, True, False]


@pytest.mark.parametrize("shape", [{"model": "mamba"}, {"backend": "SOME_NEW_BACKEND"}], ids=str)
def test_a_cache_that_has_no_prefixes_keeps_no_history(pair, shape):
    assert first_turn(pair(**shape)[1]) == {}


def test_a_server_in_both_pools_finds_its_own_history_in_its_prefix_cache(pair):
    _, d = pair()
    assert prefilled(d, first_turn(d)) < len(NEXT) - len(FIRST)
    assert not any(name.startswith("receive") for name in outcomes(d))
