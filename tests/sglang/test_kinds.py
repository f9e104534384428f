"""A pair of real servers for each kind of cache and of parallelism.

The prefill server rates the pair's reply in one prefill of its own, which no hand-over touches.
A control zeroes a part of what has arrived, and must then be further off than is allowed. Between
single ranks, the two caches must also be equal, byte for byte.
"""

import concurrent.futures
import contextlib
import dataclasses
import re
import shlex

import pytest

import checkpoints
from fleet import HAS_GPU, Fleet, distance, generate, rate, tokens_held, until

RADIX = "--disaggregation-decode-enable-radix-cache"


@dataclasses.dataclass
class Case:
    model: str
    prefill: str
    decode: str
    both: str = ""
    gpu: bool | None = None
    """None is a GPU if there is one. Several ranks share the CPU."""
    controls: tuple[str, ...] = ("full",)
    tolerance: float = 0.12
    """On a GPU, where the kernels of prefill and decode round bfloat16 differently."""
    alone: bool = False
    """On a GPU, a third server is the reference: Triton decodes with a window one token shorter."""


CASES = {
    "tp2_to_pp2": Case("dense", "--tp-size 2", "--pp-size 2 --page-size 16", gpu=False),
    "pp2_to_tp2": Case("dense", "--pp-size 2 --page-size 16", f"--tp-size 2 {RADIX}", gpu=False),
    "dp_attention": Case("mla with yarn", "", "", "--tp-size 2 --attn-dp-size 2", gpu=False),
    "optimistic": Case("dense", "--optimistic-prefill-attempts 2", "", gpu=False),
    "mla_replicas": Case("mla with yarn", "--tp-size 2", "--page-size 16", gpu=False),
    "mla": Case("mla", "--page-size 1", f"--page-size 64 {RADIX}", gpu=True),
    "window": Case(
        "window", "--page-size 16", "--page-size 64", controls=("full", "window"), alone=True
    ),
    "window_prefix": Case(
        "window", "--page-size 16", f"--page-size 1 {RADIX}", gpu=False, controls=("full", "window")
    ),
    "mamba": Case("mamba", "", "--page-size 16", gpu=True, controls=("full", "state")),
    "mamba_on_cpu": Case(
        "mamba", "--disable-radix-cache", "--page-size 16", gpu=False, controls=("full", "state")
    ),
    "fp8": Case("dense", "--page-size 64", "", "--kv-cache-dtype fp8_e4m3", True, tolerance=0.3),
    "draft": Case(
        "dense",
        "",
        "--page-size 16",
        "--speculative-algorithm EAGLE --speculative-num-steps 2 --speculative-eagle-topk 1 "
        "--speculative-num-draft-tokens 3",
        gpu=True,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_pair(name, tmp_path, prompt, record_property):
    case = CASES[name]
    if case.gpu and not HAS_GPU:
        pytest.skip("SGLang has the kernels of this case only for a GPU")
    gpu = HAS_GPU if case.gpu is None else case.gpu
    tolerance = case.tolerance if gpu else 0.001
    model = checkpoints.write(tmp_path / "model", case.model)
    both = case.both if gpu else f"{case.both} --dtype float32"
    if "--speculative" in both:
        draft = checkpoints.write(tmp_path / "draft", "draft")
        both += f" --speculative-draft-model-path {shlex.quote(str(draft))}"

    with contextlib.closing(Fleet(tmp_path)) as fleet:
        for mode, options in (("prefill", case.prefill), ("decode", case.decode)):
            fleet.serve(mode, model, *shlex.split(f"{options} {both}"), mode=mode, gpu=gpu)
        if case.alone and gpu:
            fleet.serve("alone", model, *shlex.split(f"{case.prefill} {both}"), gpu=gpu)

        def gap(tokens, **options):
            reply = fleet.hand_over("prefill", "decode", tokens, **options)
            if case.alone and gpu:
                return distance(reply, generate(fleet["alone"], tokens))
            return distance(reply, rate(fleet["prefill"], tokens, reply.tokens))

        prompts = [prompt(length) for length in (2, 40, 64, 101, 165, 700)]
        with concurrent.futures.ThreadPoolExecutor() as pool:
            gaps = list(pool.map(gap, prompts))
        gaps.append(gap(prompts[-1][:600] + prompt(30)))
        # With no step of decoding, a decode server keeps a prompt's pages just as they came.
        fleet.hand_over("prefill", "decode", kept := prompt(400), sampling={"max_new_tokens": 1})
        gaps.append(gap(kept[:200] + prompt(30)))
        # An idle server stops if a page is missing from its pool, and would then fail the controls.
        until(lambda: tokens_held(fleet["prefill"]) == tokens_held(fleet["decode"]) == 0)
        controls = [gap(prompt(12), probe=part) for part in case.controls]
        record_property("distances", gaps)
        record_property("controls", controls)
        if not re.search("--[tp]p-size", f"{case.prefill} {case.decode} {both}"):
            fleet.hand_over("prefill", "decode", prompt(700), probe="digests")
            logs = (fleet[mode].log() for mode in ("prefill", "decode"))
            sent, received = (dict(re.findall(r"digest of (\w+): (\w{64})", log)) for log in logs)
            assert sent == received
            assert sent.keys() == {*case.controls, *["draft"] * ("--speculative" in both)}
        assert max(gaps) <= tolerance < min(controls)
