"""Servers of several ranks or engines, and the extensible cache. Each prefills and then decodes.

vLLM gives each rank of a machine its own GPU, so two ranks here pass for two machines.
"""

import pytest

import seeded_model
from checks import are_free, check_close_hand_overs, check_hand_overs, counting, in_parallel
from servers import free_port
from vllm_site import GUEST

LENGTHS = (2, 18, 65, 500, 1026, 3000)


def start(site, prompt, kv_heads=4):
    """Adds an ordinary server, `alone`, to the test's `special`, and a proxy in each direction."""
    seeded_model.write(site.model, seed=1, kv_heads=kv_heads)
    site.serve("alone", site.connected("kv_both", "alone", host_coordinator=True))
    site.proxy("proxy to special", "alone", "special")
    site.proxy("proxy to alone", "special", "alone")
    site.start_all()
    # Kernels are compiled when they are first needed.
    in_parallel(lambda name: site[name].complete(prompt=prompt(1500)), ("alone", "special"))


@pytest.fixture
def site(own_site):
    own_site.model = own_site.folder / "model"
    return own_site


def check_both_ways(site, prompt):
    for decode in ("special", "alone"):
        # The reference must not find the prompts in its prefix cache, loaded or computed.
        prompts = [prompt(length) for length in LENGTHS]
        assert check_hand_overs(site, prompts, decode, at_once=4, cache_salt="fresh") == 0
    assert are_free(site["alone"], site["special"])


@pytest.mark.parametrize("context_ranks", [1, 2], ids=["tensor", "context"])
def test_two_ranks_exchange_caches_with_one(site, prompt, context_ranks):
    options = [
        *("--tensor-parallel-size=2", f"--decode-context-parallel-size={context_ranks}"),
        *("--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"),
        *("--enforce-eager", "--disable-custom-all-reduce"),
        site.connected("kv_both", "alone", **GUEST),
    ]
    for name, own in (("special", []), ("second rank", ["--node-rank=1", "--headless"])):
        site.serve(
            name,
            *(*options, *own),
            NCCL_HOSTID=name,
            VLLM_ALLREDUCE_USE_SYMM_MEM="0",
            VLLM_BATCH_INVARIANT="0",
        )
    # Context parallelism divides the tokens of ranks that would hold copies of a head.
    start(site, prompt, kv_heads=4 if context_ranks == 1 else 1)
    for decode in ("special", "alone"):
        prompts = [prompt(length) for length in LENGTHS]
        check_close_hand_overs(site[f"proxy to {decode}"], site[decode], prompts, tolerance=0.15)
    assert are_free(site["alone"], site["special"])


def test_data_parallel_engines_share_requests_and_the_choices_of_one(site, prompt):
    options = [
        *("--data-parallel-size=2", "--data-parallel-size-local=1"),
        *("--data-parallel-address=127.0.0.1", f"--data-parallel-rpc-port={free_port()}"),
        site.connected("kv_both", "alone", **GUEST),
    ]
    site.serve("special", *options)
    site.serve("second engine", *options, "--data-parallel-start-rank=1", "--headless")
    start(site, prompt)
    check_both_ways(site, prompt)

    def loaded():
        name, source = "prompt_tokens_by_source_total", "external_kv_transfer"
        return [site["special"].metric(name, source=source, engine=engine) for engine in "01"]

    before, options = loaded(), {"prompt": prompt(100), "n": 4, "temperature": 1, "seed": 1}
    with counting(site["alone"]) as counts:
        choices = site["proxy to special"].complete(**options)["choices"]
    assert counts["computed"] + counts["cached"] == 100
    assert loaded() == [count + 99 for count in before]
    assert choices == site["alone"].complete(**options)["choices"]
    assert are_free(site["alone"], site["special"])


def test_a_cache_may_be_extensible(site, prompt):
    transfer = site.connected("kv_both", "alone", transport="ucx", **GUEST)
    site.serve("special", transfer, "--enable-extensible-kv-cache", cache_bytes=None)
    start(site, prompt)
    assert "committed to the KV cache" in site["special"].log()
    check_both_ways(site, prompt)
