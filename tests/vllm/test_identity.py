"""Two servers exchange a cache if it means the same to both, and only then.

The toy model cannot tell one model's cache from another's, so these tests look at the refusal.
"""

import shutil

import pytest
import safetensors.torch
import torch
from vllm import config as configs
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader.reload.inplace import reload_weights

from engine import PROMPT, decode, hand_over, new_model_config, prefill, run
from toy_model import HEAD_SIZE, write_checkpoint

LONG_ROPE = {
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "original_max_position_embeddings": 128,
        "short_factor": [1.0] * (HEAD_SIZE // 2),
        "long_factor": [2.0] * (HEAD_SIZE // 2),
    }
}
NAMED = {"model": "step 100"}


def loading(load_format):
    return {"load_config": configs.LoadConfig(load_format=load_format)}


@pytest.fixture
def serve(start, tmp_path):
    """Writes a checkpoint, by default over the last one, and starts a server on it."""

    def serve(role, folder="model", files=None, options=None, **rest):
        path = write_checkpoint(tmp_path / folder, **files or {})
        return start(role, model_config=new_model_config(path, **options or {}), **rest)

    return serve


def halve_theta(config):
    config.rope_parameters = {"rope_type": "default", "rope_theta": 5e3}
    return config


# Weights and options


@pytest.mark.parametrize(
    ("prefill_side", "decode_side"),
    [
        ({}, {"folder": "elsewhere"}),
        ({}, {"files": {"transformers_version": "9"}}),
        ({}, {"options": {"max_model_len": 128}}),
        ({}, {"in_workers": loading("runai_streamer")}),
        ({"in_workers": loading("dummy")}, {"in_workers": loading("dummy"), "files": {"seed": 1}}),
        ({"files": LONG_ROPE}, {"files": LONG_ROPE, "options": {"max_model_len": 200}}),
        ({"extra": NAMED}, {"extra": NAMED, "files": {"seed": 1, "rms_norm_eps": 0.1}}),
        ({"extra": NAMED}, {"extra": NAMED, "in_workers": loading("modelexpress")}),
    ],
)
def test_what_leaves_the_cache_alike_may_differ(serve, prefill_side, decode_side):
    p, d = serve("kv_producer", **prefill_side), serve("kv_consumer", **decode_side)
    assert hand_over(p, d) == 1


@pytest.mark.parametrize(
    ("both", "decode_side", "ingredient"),
    [
        ({}, {"files": {"seed": 1}}, "weights"),
        ({}, {"in_workers": loading("dummy")}, "weights"),
        ({}, {"files": {"rope_theta": 5e3}}, "config"),
        ({}, {"options": {"hf_overrides": {"rope_theta": 5e3}}}, "overrides"),
        ({}, {"options": {"hf_overrides": halve_theta}}, "overrides"),
        ({"files": LONG_ROPE}, {"options": {"max_model_len": 128}}, "longrope"),
        ({"files": LONG_ROPE, "extra": NAMED}, {"options": {"max_model_len": 128}}, "longrope"),
    ],
)
def test_what_changes_the_cache_is_named(serve, log, both, decode_side, ingredient):
    p, d = serve("kv_producer", **both), serve("kv_consumer", **both, **decode_side)
    assert hand_over(p, d) is None
    assert differing(log) == {ingredient}


def differing(log):
    """The ingredients in which the two tags of the first failure differ."""
    message = next(text for text in log.messages if "model differs" in text)
    sent, held = (set(tag.split()) for tag in message.split("model differs")[1].split('"')[1::2])
    return {word.partition("=")[0] for word in sent ^ held}


def test_weights_that_are_quantized_as_they_load_are_other_weights(start, log, tmp_path):
    quantized = new_model_config(write_checkpoint(tmp_path))
    quantized.quantization = "fp8"
    assert hand_over(start("kv_producer"), start("kv_consumer", model_config=quantized)) is None
    assert differing(log) == {"quantization"}


def test_media_must_be_prepared_alike_on_whichever_device(start, log, tmp_path):
    def seeing(**processor):
        config = new_model_config(write_checkpoint(tmp_path))
        config.multimodal_config = configs.MultiModalConfig(mm_processor_kwargs=processor)
        return {"in_workers": {"model_config": config}}

    p = start("kv_producer", **seeing(max_pixels=100))
    assert hand_over(p, start("kv_consumer", **seeing(max_pixels=100, device="cpu"))) == 1
    assert hand_over(p, start("kv_consumer", **seeing(max_pixels=200)), name=2) is None
    assert differing(log) == {"media"}


def test_long_rope_keeps_its_factors_when_the_length_is_fitted_to_memory(serve, start, tmp_path):
    p = serve("kv_producer", files=LONG_ROPE)
    fitted = new_model_config(tmp_path / "model", max_model_len=-1)
    fitted.max_model_len = 128
    assert hand_over(p, start("kv_consumer", model_config=fitted)) == 1


def test_weights_that_cannot_be_read_must_be_named(start):
    with pytest.raises(ValueError, match=r"modelexpress.*set model"):
        start("kv_producer", in_workers=loading("modelexpress"))


# Draft models


@pytest.fixture
def drafting(model_config, tmp_path):
    def drafting(folder=None, seed=0):
        draft = {"method": "ngram", "prompt_lookup_max": 2}
        if folder:
            draft = {
                "method": "draft_model",
                "model": str(write_checkpoint(tmp_path / folder, seed)),
            }
        speculative = configs.SpeculativeConfig(
            num_speculative_tokens=1,
            target_model_config=model_config,
            target_parallel_config=configs.ParallelConfig(),
            **draft,
        )
        model = "drafted" if folder else "full"
        return {"model": model, "in_workers": {"speculative_config": speculative}}

    return drafting


def test_a_draft_model_is_known_by_its_weights(start, log, drafting):
    p = start("kv_producer", **drafting("draft"))
    assert hand_over(p, start("kv_consumer", **drafting("copy"))) == 1
    assert hand_over(p, start("kv_consumer", **drafting("draft", seed=1)), name=2) is None
    assert differing(log) == {"draft"}


def test_a_draft_model_in_a_pipeline_is_refused(start, drafting):
    with pytest.raises(ValueError, match="draft model's layers in a pipeline"):
        start("kv_producer", pp=5, **drafting("draft"))


def test_a_drafter_without_a_cache_may_be_on_one_side(start, drafting):
    assert hand_over(start("kv_producer"), start("kv_consumer", **drafting())) == 1


# Weights that change while the server runs


def test_a_server_that_takes_weight_updates_must_name_its_weights(start):
    updated = {"weight_transfer_config": configs.WeightTransferConfig()}
    with pytest.raises(ValueError, match=r"--weight-transfer-config.*set model"):
        start("kv_producer", in_workers=updated)
    p, d = start("kv_producer", NAMED, in_workers=updated), start("kv_consumer", NAMED)
    assert hand_over(p, d) == 1


def test_weights_are_reloaded_only_if_the_operator_names_them(start):
    def reload(engine):
        return reload_weights(
            engine.scheduler.vllm_config, engine.workers[0].modules, [], None, False
        )

    with pytest.raises(ValueError, match=r"reload.*set model"):
        reload(start("kv_producer"))
    assert reload(start("kv_consumer", NAMED)) is None


# Adapters


def adapter(folder, value=0.0, alpha=8):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(f'{{"r": 8, "lora_alpha": {alpha}}}')
    weights = {"lora_A.weight": torch.full((8, 8), value)}
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    return LoRARequest("adapter", 1, str(folder))


def test_an_adapter_may_lie_elsewhere(start, tmp_path):
    p, d = start("kv_producer"), start("kv_consumer")
    assert decode(p, d, prefill(p, lora=adapter(tmp_path / "p")), lora=adapter(tmp_path / "d")) == 1


@pytest.mark.parametrize("other", [None, {"value": 1.0}, {"alpha": 16}], ids=str)
def test_another_adapter_of_the_same_name_is_refused(start, log, tmp_path, other):
    p, d = start("kv_producer"), start("kv_consumer")
    lora = other and adapter(tmp_path / "d", **other)
    assert decode(p, d, prefill(p, lora=adapter(tmp_path / "p")), lora=lora) is None
    assert "another prompt, adapter" in log.text
    assert decode(p, d, None, request_id="again", lora=lora) == len(PROMPT)


@pytest.mark.parametrize("side", ["p", "d"])
@pytest.mark.parametrize("change", ["rewritten", "removed"])
def test_an_adapter_whose_files_have_changed_is_not_handed_over(start, log, tmp_path, side, change):
    """The workers may hold the old weights or the new, and so may the prefix cache."""
    p, d = start("kv_producer"), start("kv_consumer")
    on_p, on_d = adapter(tmp_path / "p"), adapter(tmp_path / "d")
    assert decode(p, d, prefill(p, lora=on_p), lora=on_d) == 1
    shutil.rmtree(tmp_path / side)
    if change == "rewritten":
        adapter(tmp_path / side, value=1.0)
    prompt = PROMPT[::-1]
    params = prefill(p, prompt, "p2", lora=on_p)
    assert decode(p, d, params, prompt, "d2", lora=on_d) == len(prompt)
    assert "are not handed over" in log.text
    run(p, d, until=lambda: p.idle, seconds=5)
