"""The prefill server's first token goes to a streaming client, and the reply goes on from it."""

import pytest

import seeded_model
from checks import are_free, continuations, counting, in_parallel, offer, once_early, streamed


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 1, "seed": 5, "top_p": 0.9, "frequency_penalty": 1, "min_tokens": 4},
        {"max_tokens": 1},
        {"max_tokens": 2},
    ],
    ids=str,
)
def test_a_stream_is_a_single_servers(site, early, prompt, chat, sampling):
    prompts = [prompt(length) for length in (1, 18, 100, 1025, 1500)]
    with counting(site["decode"]) as counts:
        results = in_parallel(lambda tokens: streamed(early, tokens, chat, **sampling), prompts)
    assert counts["computed"] == len(prompts)
    assert results == [streamed(site["alone"], tokens, chat, **sampling) for tokens in prompts]


def test_a_stop_string_may_begin_in_the_first_token(site, early, prompt):
    for words in (1, 2, 3):
        tokens = prompt(100)
        stop = seeded_model.text_of(streamed(site["alone"], tokens)["token_ids"][:words])
        result = streamed(early, tokens, stop=stop)
        assert result["finish_reason"] == ["stop"]
        assert result == streamed(site["alone"], tokens, stop=stop)
    assert are_free(site["prefill"], site["decode"])


def test_a_sampled_stream_goes_on_from_its_first_token(site, early, prompt):
    tokens = prompt(100)
    results = [streamed(early, [n, *tokens], temperature=1) for n in range(3, 9)]
    for n, result in zip(range(3, 9), results, strict=True):
        first, *_ = result["token_ids"]
        _, (second, *_) = continuations(site["alone"], [[n, *tokens, first]], max_tokens=1)[0]
        assert second.items() <= result["top_logprobs"][1].items()


def test_the_decode_server_begins_with_the_token_that_it_is_given(site, prompt):
    tokens = prompt(100)
    params = offer(site, tokens) | {"first_token": 77}
    result = streamed(site["decode"], tokens, kv_transfer_params=params)
    wanted = streamed(site["alone"], [*tokens, 77], max_tokens=15)
    assert result["token_ids"] == [77, *wanted["token_ids"]]
    assert result["top_logprobs"][1:] == wanted["top_logprobs"]


def test_a_decode_server_that_would_begin_otherwise_goes_on_from_the_token_sent(site, prompt):
    """The faulty one loses a token of these short prompts. Its own reply may also come first."""
    proxy, forced = once_early(site, prompt, "faulty"), 0
    for tokens in (prompt(3) for _ in range(12)):
        result, own = streamed(proxy, tokens), continuations(proxy, [tokens])[0][0]
        assert len(result["tokens"]) == result["usage"]["completion_tokens"] == 16
        if result["tokens"] != own:
            forced += 1
            assert result["tokens"][0] == streamed(site["alone"], tokens)["tokens"][0] != own[0]
    assert forced
    assert are_free(site["prefill"], site["faulty"])
