"""Two servers exchange a cache if it means the same to both, and only then.

The toy model cannot tell one model's cache from another's, so these tests look at the refusal.
"""

import json
import shutil
import time

import pytest
import safetensors.torch
import torch
from vllm import config as configs
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.multimodal import inputs
from vllm.multimodal.cache.shm import ShmObjectStoreSenderCache
from vllm.multimodal.hasher import MultiModalHasher

from engine import (
    PROMPT,
    Engine,
    Shape,
    decode,
    hand_over,
    new_config,
    new_model_config,
    prefill,
    run,
)
from servers import free_port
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


def test_rows_that_were_edited_in_an_embedding_show_at_any_tp_size(start, log, tmp_path):
    def checkpoint(folder, value):
        embedding = torch.zeros(50_000, 512, dtype=torch.float16)
        embedding[40_000:40_250] = value
        tensors = {f"norm.{n}": torch.ones(8) for n in range(300)} | {"embedding": embedding}
        path = write_checkpoint(tmp_path / folder)
        safetensors.torch.save_file(tensors, path / "model.safetensors")
        return new_model_config(path)

    p = start("kv_producer", model_config=checkpoint("model", 0), tp=4)
    assert hand_over(p, start("kv_consumer", model_config=checkpoint("copy", 0))) == 1
    edited = start("kv_consumer", model_config=checkpoint("edited", 1), tp=2)
    assert hand_over(p, edited, name=2) is None
    assert differing(log) == {"weights"}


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


@pytest.mark.parametrize("file", ["preprocessor", "processor", "video_preprocessor"])
def test_the_files_that_prepare_media_must_be_alike(start, log, tmp_path, file):
    def seeing(folder, **fields):
        config = new_model_config(path := write_checkpoint(tmp_path / folder))
        (path / f"{file}_config.json").write_text(json.dumps(fields))
        config.multimodal_config = configs.MultiModalConfig()
        return {"in_workers": {"model_config": config}}

    p = start("kv_producer", **seeing("model", image_mean=0.5))
    assert hand_over(p, start("kv_consumer", **seeing("copy", image_mean=0.5))) == 1
    assert hand_over(p, start("kv_consumer", **seeing("other", image_mean=0.4)), name=2) is None
    assert differing(log) == {"media"}


def test_long_rope_keeps_its_factors_when_the_length_is_fitted_to_memory(serve, start, tmp_path):
    p = serve("kv_producer", files=LONG_ROPE)
    fitted = new_model_config(tmp_path / "model", max_model_len=-1)
    fitted.max_model_len = 128
    assert hand_over(p, start("kv_consumer", model_config=fitted)) == 1


@pytest.mark.parametrize("change", ["rewritten", "relinked"])
def test_weights_that_are_replaced_during_the_start_stop_it(tmp_path, change):
    folders = [write_checkpoint(tmp_path / name, seed) for seed, name in enumerate("ab")]
    (current := tmp_path / "current").symlink_to(folders[0])
    config = new_config(new_model_config(current), Shape(), "kv_consumer", free_port(), {})
    time.sleep(0.05)  # a file's times are coarse
    if change == "rewritten":
        write_checkpoint(folders[0], seed=1)
    else:
        current.unlink()
        current.symlink_to(folders[1])
    with pytest.raises(ValueError, match="has changed since this server started"):
        Engine(config, Shape())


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


# Media


def image(model_path, shade, given=None, identifier=None, **rest):
    """As the API server describes one. `given` stands for what its processor has made of it."""
    identifier = identifier or MultiModalHasher.hash_kwargs(
        "blake3", model_id=model_path, image=shade
    )
    pixels = torch.full((3, 8, 8), float(shade if given is None else given), dtype=torch.bfloat16)
    field = inputs.MultiModalFieldElem(pixels, inputs.MultiModalBatchedField())
    fields = {"data": inputs.MultiModalKwargsItem(pixel_values=field)} | rest
    position = inputs.PlaceholderRange(offset=4, length=8)
    return [
        inputs.MultiModalFeatureSpec(
            modality="image", identifier=identifier, mm_position=position, **fields
        )
    ]


IN_SHARED_MEMORY = {"data": ShmObjectStoreSenderCache.address_as_item(None, 64, 1, [0])}
LAYOUT_ONLY = {"given": 0, "is_metadata_only": True}


@pytest.mark.parametrize(
    ("on_p", "on_d", "computed"),
    [
        (image("/a", 1), image("/b", 1), 1),
        (image("/a", 1), image("/a", 1, given=1.1), 1),
        (image("/a", 1, **IN_SHARED_MEMORY), image("/a", 1, **IN_SHARED_MEMORY), 1),
        (image("/a", 1), image("/a", 2), None),
        (image("/a", 1), image("/b", 2), None),
        (image("/a", 1, **IN_SHARED_MEMORY), image("/b", 2, **IN_SHARED_MEMORY), None),
        (image("/a", 1, **LAYOUT_ONLY), image("/b", 2, **LAYOUT_ONLY), None),
    ],
)
def test_an_image_is_known_by_its_id_or_its_contents(start, on_p, on_d, computed):
    p, d = start("kv_producer"), start("kv_consumer")
    assert decode(p, d, prefill(p, media=on_p), media=on_d) == computed


def test_an_id_that_a_client_gave_to_two_images_vouches_for_neither(start):
    """The prefill server answers the second from what the first left in its prefix cache."""
    p, d = start("kv_producer"), start("kv_consumer")
    p.add("local", PROMPT, media=image("/a", 1, identifier="mine"))
    run(p, until=lambda: "local" in p.replies)
    params = prefill(p, media=image("/a", 2, identifier="mine"))
    assert decode(p, d, params, media=image("/a", 2)) is None


# Adapters


def adapter(folder, value=0.0, alpha=8, **options):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    config = {"r": 8, "lora_alpha": alpha, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    layer = "base_model.model.model.layers.0.self_attn.q_proj"
    weights = {f"{layer}.lora_{half}.weight": torch.full((8, 8), value) for half in "AB"}
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    return LoRARequest("adapter", 1, str(folder), **options)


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
@pytest.mark.parametrize(("loaded", "on_disk"), [(1.0, 0.0), (0.0, 1.0)])
def test_an_adapter_whose_files_have_changed_is_not_handed_over(
    start, tmp_path, side, loaded, on_disk
):
    """vLLM reads them again after an eviction."""
    engines = {"p": start("kv_producer"), "d": start("kv_consumer")}
    loras = {name: adapter(tmp_path / name, loaded * (name == side)) for name in engines}
    for name, engine in engines.items():
        engine.add_lora(loras[name])
    adapter(tmp_path / side, on_disk)
    p, d = engines.values()
    assert decode(p, d, prefill(p, lora=loras["p"]), lora=loras["d"]) in (None, len(PROMPT))


@pytest.mark.parametrize("side", ["p", "d"])
@pytest.mark.parametrize("value", [0.0, 1.0], ids=["same weights", "other weights"])
def test_a_path_that_has_given_two_adapters_is_not_handed_over(start, log, tmp_path, side, value):
    """The prefix cache may hold the work of either."""
    engines = {"p": start("kv_producer"), "d": start("kv_consumer")}
    p, d = engines.values()
    loras = {name: adapter(tmp_path / name) for name in engines}

    def ask(number):
        prompt = [number, *PROMPT[1:]]
        params = prefill(p, prompt, f"p{number}", lora=loras["p"])
        return decode(p, d, params, prompt, f"d{number}", lora=loras["d"])

    assert ask(1) == 1
    engines[side].add_lora(adapter(tmp_path / side, value, load_inplace=True))
    first, second = ask(2), ask(3)
    if value:
        # The scheduler hears of it only with the result of a step.
        assert (first in (None, len(PROMPT)), second) == (True, len(PROMPT))
        assert "are not handed over" in log.text
    else:
        assert (first, second) == (1, 1)
    run(p, d, until=lambda: p.idle, seconds=5)


def test_an_adapter_whose_files_change_while_it_loads_is_not_handed_over(start, log, tmp_path):
    p, d = start("kv_producer"), start("kv_consumer")
    on_p, on_d = adapter(tmp_path / "p", 1.0), adapter(tmp_path / "d")
    last_step = p.workers[0].adapters._adapter_manager.warn_disabled_embedding_modules
    last_step.side_effect = lambda _loaded: adapter(tmp_path / "p")
    assert decode(p, d, prefill(p, lora=on_p), lora=on_d) == len(PROMPT)
    assert "changed while they were read" in log.text
