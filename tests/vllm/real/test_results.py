"""A pair gives a single server's tokens and log-probabilities, bit for bit.

In vLLM's batch-invariant mode, a result does not depend on how a prompt is cut into steps or on
what else runs.
"""

import pytest
from vllm.platforms import current_platform

from checks import are_free, check_hand_overs, continuations, counting, streamed
from seeded_model import TOKEN_BYTES

# Around the edges of both block sizes and of a prefill chunk.
LENGTHS = (1, 2, 16, 17, 18, 64, 65, 66, 500, 1024, 1025, 1026, 3000, 8000)


@pytest.mark.parametrize("decode", ["decode", "unlike"])
def test_a_pair_gives_a_single_servers_result_at_any_length(site, prompt, decode):
    assert check_hand_overs(site, [prompt(length) for length in LENGTHS], decode) == 0
    assert are_free(site["prefill"], site[decode])


def test_a_healthy_start_warns_of_nothing_and_the_metrics_name_the_path(site, prompt):
    for line in (site["prefill"].log() + site["decode"].log()).splitlines():
        assert "coordinator" not in line or " INFO " in line
    check_hand_overs(site, [prompt(100)])
    path = "mapped/gpu" if current_platform.is_cuda() else "mapped/host"
    assert site["decode"].metric("kvferry_bytes_total", path=path) > 0


def test_one_lost_token_would_show(site, prompt):
    prompts = [prompt(length) for length in (18, 65, 500)]
    with counting(site["faulty"]) as counts:
        results = continuations(site["proxy to faulty"], prompts)
    assert counts["computed"] == len(prompts)
    wanted = continuations(site["alone"], prompts)
    assert all(ours != theirs for ours, theirs in zip(results, wanted, strict=True))
    # Without a load, the same server agrees.
    assert continuations(site["faulty"], prompts, cache_salt="fresh") == wanted


def test_only_what_the_prefix_cache_lacks_travels(site, prompt):
    first = prompt(1000)
    assert check_hand_overs(site, [first]) == 0
    assert check_hand_overs(site, [first + prompt(300)]) == 992
    assert check_hand_overs(site, [first[:100] + prompt(300)]) == 96
    assert check_hand_overs(site, [first[:512]]) == 496
    assert check_hand_overs(site, [first[:513]]) == 512
    assert are_free(site["prefill"], site["decode"])


@pytest.mark.parametrize("decode", ["decode", "unlike"])
def test_concurrent_requests_keep_their_own_caches(site, draw, prompt, decode):
    system = prompt(320)
    prompts = [draw.choice(([], system)) + prompt(draw.randrange(20, 2500)) for _ in range(48)]
    assert check_hand_overs(site, prompts, decode, at_once=16) <= len(prompts) * len(system)
    assert are_free(site["prefill"], site[decode])


def test_several_choices_share_one_transfer(site, prompt):
    with counting(site["decode"]) as counts:
        reply = site["proxy to decode"].complete(prompt=prompt(100), n=3, temperature=0.5)
    assert len(reply["choices"]) == 3
    assert counts["bytes"] == 99 * TOKEN_BYTES
    assert are_free(site["prefill"], site["decode"])


def test_a_list_of_prompts_leaves_no_offer_behind(site, prompt):
    prompts = [prompt(100) for _ in range(3)]
    pair, alone = (site[name].complete(prompt=prompts) for name in ("proxy to decode", "alone"))
    assert pair["choices"] == alone["choices"]
    assert are_free(site["prefill"], site["decode"])


@pytest.mark.parametrize("stream", [False, True])
def test_the_next_turn_of_a_session_fetches_the_reply(site, prompt, stream):
    prefill, name = site["unlike"], f"proxy to history {stream}"
    site.proxy(name, "unlike", "history")
    first, options = prompt(100), {"max_tokens": 100, "session_id": "chat"}
    if stream:
        reply = streamed(site[name], first, **options)
    else:
        (reply,) = site[name].complete(prompt=first, return_token_ids=True, **options)["choices"]
    turn = [first + reply["token_ids"] + prompt(30)]
    with counting(prefill) as counts:
        result = continuations(site[name], turn, session_id="chat")
    assert counts["computed"] == 1 + 30
    assert result == continuations(site["alone"], turn)
