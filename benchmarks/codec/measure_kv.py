"""Measures the entropy of real KV caches, and writes samples of them for codec_bench.

Each model reads the first 1,024 tokens of each text. It computes in float32, and its cache is
rounded to each dtype. A sample, OUT/DTYPE.bin, has no header: for each model, layer and part in
turn, it holds 48 KiB of whole tokens from the end of the first text, as [token][head][dim].
"""

import argparse
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch
from transformers import AutoModel, AutoTokenizer

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
TEXTS = [Path("/usr/share/common-licenses", name) for name in ("GPL-3", "Apache-2.0", "GFDL-1.3")]
DTYPES = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]
TOKENS_PER_TEXT = 1024
SAMPLE_BYTES_PER_PLANE = 48 << 10

Patterns = npt.NDArray[np.int64]


def prefill(model_name: str, texts: list[Path]) -> list[torch.Tensor]:
    """For each text, the cache as [layer][part][token][channel]."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModel.from_pretrained(model_name, dtype=torch.float32)
    caches = []
    for text in texts:
        # Runs of spaces would be many equal tokens.
        words = " ".join(text.read_text().split())
        prompt = tokenizer(words, return_tensors="pt", truncation=True, max_length=TOKENS_PER_TEXT)
        with torch.no_grad():
            layers = model(**prompt, use_cache=True).past_key_values.layers
        cache = torch.stack([torch.cat([layer.keys, layer.values]) for layer in layers])
        caches.append(cache.transpose(2, 3).flatten(3))
    return caches


def patterns_of(values: torch.Tensor, dtype_name: str) -> Patterns:
    rounded = values.to(getattr(torch, dtype_name)).contiguous()
    return rounded.view(torch.uint8).numpy().view(f"<u{rounded.itemsize}").astype(np.int64)


def entropy_bits(symbols: Patterns) -> float:
    counts = np.bincount(symbols.ravel())
    shares = counts[counts > 0] / symbols.size
    return float(-(shares * np.log2(shares)).sum())


@dataclass
class Bfloat16Bits:
    """The entropy of each field in one plane."""

    sign: float
    mantissa: float
    exponent: float
    exponent_per_channel: float

    @staticmethod
    def of(plane: torch.Tensor) -> "Bfloat16Bits":
        patterns = patterns_of(plane, "bfloat16")
        exponents = patterns >> 7 & 0xFF
        return Bfloat16Bits(
            sign=entropy_bits(patterns >> 15),
            mantissa=entropy_bits(patterns & 0x7F),
            exponent=entropy_bits(exponents),
            exponent_per_channel=float(np.mean([entropy_bits(one) for one in exponents.T])),
        )


def report(model_name: str, cache: torch.Tensor, every_layer: bool) -> None:
    layers, _, tokens, channels = cache.shape
    print(f"{model_name}: {layers} layers, {tokens} tokens, {channels} channels")
    print(f"{'bfloat16, bits':16}  sign  mantissa  exponent  per channel")
    row = "{:16} {:5.2f} {:9.2f} {:9.2f} {:12.2f}"
    for part, name in enumerate("KV"):
        bits = np.array([astuple(Bfloat16Bits.of(plane)) for plane in cache[:, part]])
        for layer in range(layers if every_layer else 0):
            print(row.format(f"{name}, layer {layer}", *bits[layer]))
        for label, summary in (("mean", np.mean), ("least", np.min), ("most", np.max)):
            print(row.format(f"{name}, {label}", *summary(bits, axis=0)))
    for dtype_name in DTYPES:
        whole = np.mean([entropy_bits(patterns_of(p, dtype_name)) for p in cache.flatten(0, 1)])
        bound = 8 * getattr(torch, dtype_name).itemsize / whole
        print(f"{dtype_name}: {whole:.2f} bits with a table per plane, a ratio of {bound:.3f}")


def sample_of(cache: torch.Tensor, dtype_name: str) -> bytes:
    dtype = getattr(torch, dtype_name)
    tokens = max(SAMPLE_BYTES_PER_PLANE // (cache.shape[3] * dtype.itemsize), 1)
    return cache[:, :, -tokens:].to(dtype).contiguous().view(torch.uint8).numpy().tobytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the samples")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--texts", nargs="+", type=Path, default=TEXTS)
    parser.add_argument("--every-layer", action="store_true", help="print a row for each layer")
    arguments = parser.parse_args()

    samples = dict.fromkeys(DTYPES, b"")
    for model_name in arguments.models:
        caches = prefill(model_name, arguments.texts)
        report(model_name, torch.cat(caches, dim=2), arguments.every_layer)
        for dtype_name in DTYPES:
            samples[dtype_name] += sample_of(caches[0], dtype_name)
    arguments.out.mkdir(parents=True, exist_ok=True)
    for dtype_name, sample in samples.items():
        (arguments.out / f"{dtype_name}.bin").write_bytes(sample)


if __name__ == "__main__":
    main()
