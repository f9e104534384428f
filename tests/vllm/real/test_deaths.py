"""Servers are killed. Nothing waits for a timeout, which here outlasts a client's patience."""

import secrets
import time

import seeded_model
from checks import continuations, counting, in_parallel, offer
from vllm_site import GUEST


def offers(site, prefill, prompt):
    """Prompts and their parameters, from a router that calls in turn and one that calls at once."""
    first, second, name = prompt(100), prompt(100), {"transfer_id": secrets.token_hex()}
    params = {"do_remote_decode": True, **name}
    site[prefill].complete(prompt=second, max_tokens=1, kv_transfer_params=params)
    return [(first, offer(site, first, prefill)), (second, {"do_remote_prefill": True, **name})]


def test_requests_outlive_the_servers_that_had_them(own_site, prompt):
    site = own_site
    site.model = seeded_model.write(site.folder / "model", seed=1)
    site.serve("host", site.connected("kv_producer", "host", timeout=600))
    site.serve("guest", site.connected("kv_both", "host", timeout=600, **GUEST))
    site.serve("decode", site.connected("kv_consumer", "host", timeout=600, policy="recompute"))
    site.proxy("proxy", "host", "guest", "decode")
    site.start_all()
    proxy, decode = site["proxy"], site["decode"]
    for name in ("host", "guest"):
        for tokens, params in offers(site, name, prompt):
            continuations(decode, [tokens], kv_transfer_params=params)
    continuations(decode, [prompt(100)])

    def check_recomputed_after_death_of(name):
        cases = offers(site, name, prompt)
        time.sleep(0.2)  # an offer leaves with the server's next step
        with counting(decode) as counts:
            site[name].kill()
            killed = time.monotonic()
            results = in_parallel(
                lambda case: continuations(decode, case[:1], kv_transfer_params=case[1]), cases
            )
            print(
                f"{name}: both replies were whole {time.monotonic() - killed:.2f} s after its death"
            )
        assert counts["computed"] == 200
        assert results == [continuations(decode, case[:1], cache_salt="fresh") for case in cases]

    check_recomputed_after_death_of("guest")
    # It was one of the proxy's decode servers too.
    prompts = [prompt(100) for _ in range(4)]
    with counting(decode) as counts:
        results = continuations(proxy, prompts, at_once=4)
    assert counts["loaded"] == 4 * 99
    assert results == continuations(decode, prompts, cache_salt="fresh")
    check_recomputed_after_death_of("host")
    assert "the coordinator is gone" in decode.log()
