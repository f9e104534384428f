"""Real servers on one GPU. Most tests share the `site` of a dense model."""

import contextlib
import random
import shutil

import pytest
import torch
from vllm.platforms import current_platform

import seeded_model
from checks import OFFER_TIMEOUT_S, once_early
from vllm_site import GUEST, Site

OFFLOADING = {
    "kv_connector": "OffloadingConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"cpu_bytes_to_use": 1 << 28},
}


@pytest.fixture(scope="session", autouse=True)
def gpu():
    if not (current_platform.is_cuda() and torch.cuda.is_available()):
        pytest.skip("real servers need a GPU and a CUDA build of vLLM")


@pytest.fixture
def own_site(tmp_path):
    with contextlib.closing(Site(tmp_path)) as site:
        yield site


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("servers")
    with contextlib.closing(Site(folder)) as site:
        site.model = seeded_model.write(folder / "model", seed=1)
        serve, connected = site.serve, site.connected

        def decode(name, *options, prefill="prefill", role="kv_consumer", transfer=None, **rest):
            serve(name, connected(role, prefill, **transfer or {}), *options, **rest)
            site.proxy(f"proxy to {name}", prefill, name)

        def adapters(side, **seeds):
            paths = {n: seeded_model.write_adapter(folder / f"{side}-{n}", seeds[n]) for n in seeds}
            return "--enable-lora", "--lora-modules", *(f"{n}={paths[n]}" for n in paths)

        serve("alone")
        serve("prefill", connected("kv_producer", "prefill", timeout=OFFER_TIMEOUT_S))
        decode("decode", "--enable-trace-replay")
        site.proxy("proxy in turn", "prefill", "decode", options=["--in-turn"])
        serve(
            "lora prefill",
            connected("kv_producer", "lora prefill"),
            *adapters("p", same=1, other=1),
        )
        decode("lora decode", *adapters("d", same=1, other=2), prefill="lora prefill")
        serve("offloading", connected("kv_both", "prefill", beside=OFFLOADING, **GUEST))
        serve("history", connected("kv_both", "prefill", history=60, **GUEST))
        decode(
            "faulty",
            "--enable-trace-replay",
            transfer={"connector": "faulty_connector.FaultyConnector"},
        )
        decode("stranger", model=seeded_model.write(folder / "other", seed=2))
        decode(
            "unlike",
            model=shutil.copytree(site.model, folder / "copy"),
            block_size=64,
            role="kv_both",
            transfer={"transport": "ucx", **GUEST},
            VLLM_KV_CACHE_LAYOUT="BLHNC",
        )
        site.start_all()
        yield site


@pytest.fixture
def draw(request):
    """Seeded by the test's name, so that no test finds another's prompts in a prefix cache."""
    return random.Random(request.node.name)


@pytest.fixture
def prompt(draw):
    return lambda length: draw.choices(range(3, seeded_model.VOCABULARY), k=length)


@pytest.fixture
def early(site, prompt):
    return once_early(site, prompt, "decode")
