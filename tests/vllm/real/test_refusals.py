"""A cache of other weights, or of another prompt, is not taken."""

import seeded_model
from checks import are_free, check_hand_overs, continuations, counting, offer


def test_a_server_with_other_weights_gets_nothing(site, prompt):
    stranger = site["stranger"]
    assert site["proxy to stranger"].ask(prompt=prompt(100))[0] == 500
    assert "model differs" in stranger.log()
    assert are_free(site["prefill"], stranger)


def test_an_adapter_is_known_by_the_weights_that_a_server_has_loaded(site, prompt):
    prefill, decode, proxy = (
        site[n] for n in ("lora prefill", "lora decode", "proxy to lora decode")
    )
    prompts = [prompt(length) for length in (18, 500)]
    with counting(decode) as counts:
        results = continuations(proxy, prompts, model="same")
    assert counts["computed"] == len(prompts)
    assert results == continuations(decode, prompts, model="same", cache_salt="fresh")
    assert results != continuations(decode, prompts)
    assert proxy.ask(prompt=prompt(100), model="other")[0] == 500
    assert "another prompt, adapter" in decode.log()
    assert are_free(prefill, decode)
    # vLLM has evicted it for the other, and will read these new weights.
    seeded_model.write_adapter(site.folder / "d-same", seed=2)
    with counting(decode) as counts:
        status = proxy.ask(prompt=prompt(100), model="same")[0]
    assert status == 500 or counts["computed"] == 100


def test_weights_are_not_reloaded_under_their_old_tag(site, prompt):
    stranger, prompts = site["stranger"], [prompt(20)]
    before = continuations(stranger, prompts)
    assert stranger.call("/collective_rpc", {"method": "reload_weights"})[0] == 500
    assert "which weights a reload brings" in stranger.log()
    assert continuations(stranger, prompts) == before


def test_the_parameters_of_another_prompt_fail_the_request_and_poison_nothing(site, prompt):
    asked = prompt(100)
    assert site["decode"].ask(prompt=asked, kv_transfer_params=offer(site, prompt(100)))[0] == 500
    assert check_hand_overs(site, [asked]) == 0
