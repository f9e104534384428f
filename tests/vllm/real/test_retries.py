"""Another decode server takes over, from the same offer."""

from checks import are_free, continuations, counting


def test_after_a_failed_load_the_prompt_is_not_prefilled_again(site, prompt):
    site.proxy("proxy past stranger", "prefill", "stranger", "decode")
    proxy, prompts = site["proxy past stranger"], [prompt(500)]
    with counting(site["prefill"]) as prefilled, counting(site["decode"]) as decoded:
        results = continuations(proxy, prompts)
    assert results == continuations(site["alone"], prompts)
    assert "failed" in proxy.log()
    # The proxy's question whether the offer stands has a prompt of one token.
    assert prefilled["computed"] + prefilled["cached"] == 500 + 1
    assert decoded["loaded"] == 499
    assert are_free(site["prefill"], site["stranger"], site["decode"])
