"""What tests ask of real servers, and how they judge the answers."""

import collections
import concurrent.futures
import contextlib
import json
import time

import seeded_model
from seeded_model import TOKEN_BYTES

OFFER_TIMEOUT_S = 15
# Blocks that come back within this time did not wait for their offer to expire.
AT_ONCE_S = OFFER_TIMEOUT_S / 2


def in_parallel(function, arguments, at_once=16):
    with concurrent.futures.ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(function, arguments))


def continuations(server, prompts, at_once=1, **options):
    """Each prompt's next tokens, with the five likeliest at each step."""

    def continuation(prompt):
        choice = server.complete(prompt=prompt, logprobs=5, **options)["choices"][0]
        return choice["logprobs"]["tokens"], choice["logprobs"]["top_logprobs"]

    return in_parallel(continuation, prompts, at_once)


@contextlib.contextmanager
def counting(decode):
    """Gives where the decode server's prompt tokens came from, and the bytes that it received."""
    sources = {
        "computed": "local_compute",
        "cached": "local_cache_hit",
        "loaded": "external_kv_transfer",
    }

    def read():
        counts = {
            name: decode.metric("prompt_tokens_by_source_total", source=source)
            for name, source in sources.items()
        }
        return counts | {"bytes": decode.metric("kvferry_bytes_total", direction="receive")}

    before, change = read(), {}
    yield change
    change.update({name: value - before[name] for name, value in read().items()})


def check_hand_overs(site, prompts, decode="decode", proxy=None, at_once=1, **for_alone):
    """Returns how many tokens the decode server found in its prefix cache."""
    with counting(site[decode]) as counts:
        results = continuations(site[proxy or f"proxy to {decode}"], prompts, at_once)
    assert results == continuations(site["alone"], prompts, at_once, **for_alone)
    assert counts["computed"] == len(prompts)
    assert counts["loaded"] == sum(len(prompt) - 1 for prompt in prompts) - counts["cached"]
    assert counts["bytes"] == counts["loaded"] * TOKEN_BYTES
    return counts["cached"]


def distance(server, prompt, other, other_prompt=None):
    """The most by which the three likeliest next tokens of `other`'s own prefill differ."""

    def likeliest(server, prompt, **options):
        reply = server.complete(prompt=prompt, logprobs=20, max_tokens=2, **options)
        return reply["choices"][0]["logprobs"]["top_logprobs"][0]

    ours = likeliest(server, prompt)
    wanted = likeliest(other, other_prompt or prompt, cache_salt=f"fresh {time.monotonic()}")
    best = sorted(wanted, key=wanted.get)[-3:]
    return max(abs(ours.get(token, min(ours.values())) - wanted[token]) for token in best)


def check_close_hand_overs(proxy, decode, prompts, tolerance, alone=None):
    """For kernels that are not batch-invariant. A wrong context must be further off than that."""
    alone = alone or decode
    with counting(decode) as counts:
        distances = in_parallel(lambda prompt: distance(proxy, prompt, alone), prompts, 4)
    controls = [distance(alone, p, alone, [*(t ^ 1 for t in p[:-1]), p[-1]]) for p in prompts]
    print(f"distances: {max(distances):.3f} at most; of a wrong context: {max(controls):.3f}")
    assert counts["loaded"] == sum(len(prompt) - 1 for prompt in prompts)
    assert max(distances) < tolerance < max(controls)


def are_free(*servers, within_s=AT_ONCE_S):
    """Whether every block comes back. vLLM empties its prefix cache only then."""
    deadline = time.monotonic() + within_s
    for server in servers:
        while not json.loads(server.call("/reset_prefix_cache", {})[1])["success"]:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.2)
    return True


def offer(site, prompt, prefill="prefill"):
    params = {"do_remote_decode": True}
    reply = site[prefill].complete(prompt=prompt, max_tokens=1, kv_transfer_params=params)
    return reply["kv_transfer_params"]


def streamed(server, tokens, chat=False, **options):
    """All that a stream says, however its tokens were grouped into events."""
    if chat:
        messages = [{"role": "user", "content": seeded_model.text_of(tokens)}]
        options |= {"path": "/v1/chat/completions", "messages": messages}
        options |= {"logprobs": True, "top_logprobs": 5}
    else:
        options |= {"prompt": tokens, "logprobs": 5}
    *events, last = server.events(
        return_token_ids=True, stream_options={"include_usage": True}, **options
    )
    assert len({event["id"] for event in events}) == 1
    said = collections.defaultdict(list, usage=last["usage"])
    for (choice,) in (event["choices"] for event in events):
        parts = choice | choice.get("delta", {}) | (choice.get("logprobs") or {})
        said["text"] += choice.get("text") or choice.get("delta", {}).get("content") or ""
        for key, value in parts.items():
            if isinstance(value, list):
                said[key] += value
            elif value and key in ("role", "finish_reason", "stop_reason"):
                said[key].append(value)
    return said


def once_early(site, prompt, decode):
    """The proxy, once it knows that the decode server can be given a first token."""
    prefill, _, proxy = site["prefill"], site[decode], site[f"proxy to {decode}"]
    for _ in range(20):
        before = prefill.metric("generation_tokens_total")
        # For a stop string, an early token takes the prefill server two.
        proxy.events(prompt=prompt(20), stop="never")
        if prefill.metric("generation_tokens_total") == before + 2:
            return proxy
    raise AssertionError("the proxy never asks the prefill server for a first token")
