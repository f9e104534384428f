#!/usr/bin/env python3
"""Measures what it costs in perplexity to hand a bfloat16 cache over as FP8.

The text is cut into passages. Each one's context is prefilled, its cache is sent through kvferry
into pools of several dtypes, and the tokens that follow are scored from each pool. The model
computes in float32, so the cache is all that differs. It needs torch and transformers.
"""

import argparse
import math
import pydoc_data.topics
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import kvferry as kf

AXES = "layer kv head slot dim"
FP8 = torch.float8_e4m3fn, torch.float8_e5m2


@torch.no_grad()
def prefill(net: Any, tokens: torch.Tensor) -> torch.Tensor:
    past = net(tokens[None], logits_to_keep=1).past_key_values
    return torch.stack([torch.cat([layer.keys, layer.values]) for layer in past.layers]).bfloat16()


@torch.no_grad()
def predict(net: Any, context: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """The log-probabilities of what follows each token."""
    past = hf.DynamicCache()
    for layer, (keys, values) in enumerate(context):
        past.update(keys[None], values[None], layer)
    logits: torch.Tensor = net(tokens[None], past_key_values=past).logits[0]
    return logits.log_softmax(-1)


class Decoder:
    """A pool of one dtype, with a scale for each layer's keys and for its values."""

    def __init__(self, like: torch.Tensor, dtype: torch.dtype, scales: torch.Tensor, address: str):
        self.pool = torch.zeros(like.shape, dtype=dtype)
        self.scales = scales
        cache = kf.KvCache(self.pool, AXES, scales={"k": scales[:, 0], "v": scales[:, 1]})
        self.receiver = kf.Receiver(cache, address, "quality", convert=True)
        self.loss = self.divergence = self.agreement = 0.0

    def fetch(self, passage: str) -> torch.Tensor:
        self.receiver.fetch(passage, range(self.pool.shape[3])).wait()
        return self.pool.float() * self.scales[:, :, None, None, None]

    def score(self, predicted: torch.Tensor, reference: torch.Tensor, truth: torch.Tensor) -> None:
        self.loss -= float(predicted.gather(1, truth[:, None]).mean())
        self.divergence += float((reference.exp() * (reference - predicted)).sum(1).mean())
        self.agreement += float((predicted.argmax(1) == reference.argmax(1)).float().mean())


def measure(options: argparse.Namespace, address: str) -> None:
    net = hf.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    topics = pydoc_data.topics.topics
    text = options.text.read_text() if options.text else "\n".join(dict.fromkeys(topics.values()))
    tokens = torch.tensor(
        hf.AutoTokenizer.from_pretrained(options.model).encode(text, verbose=False)
    )
    length, count = options.context + options.scored + 1, options.passages
    if len(tokens) < length * (count + 1):
        raise SystemExit(
            f"the text has {len(tokens)} tokens, and {length * (count + 1)} are needed"
        )
    calibration, *passages = tokens.unfold(0, length, len(tokens) // (count + 1))[: count + 1]

    pool = prefill(net, calibration[: options.context])
    peaks = pool.abs().amax((2, 3, 4)).float()
    ones = torch.ones_like(peaks)
    decoders = {"bfloat16": Decoder(pool, torch.bfloat16, ones, address)}
    for dtype in FP8:
        name = str(dtype).removeprefix("torch.")
        decoders[f"{name}, scales of 1"] = Decoder(pool, dtype, ones, address)
        decoders[f"{name}, calibrated"] = Decoder(
            pool, dtype, peaks / torch.finfo(dtype).max, address
        )

    sender = kf.Sender(kf.KvCache(pool, AXES), address, "quality")
    for number, passage in enumerate(passages):
        pool.copy_(prefill(net, passage[: options.context]))
        offer = sender.publish(f"passage-{number}", range(options.context))
        inputs, truth = passage[options.context : -1], passage[options.context + 1 :]
        reference = predict(net, pool.float(), inputs)
        for decoder in decoders.values():
            decoder.score(predict(net, decoder.fetch(offer.request_id), inputs), reference, truth)
        offer.cancel(wait=True)

    print("| Cache | Perplexity | KL divergence | Same top token |\n|---|---|---|---|")
    for name, each in decoders.items():
        print(
            f"| {name} | {math.exp(each.loss / count):.3f} | {each.divergence / count:.4f} "
            f"| {each.agreement / count:.1%} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--passages", type=int, default=16, help="and one more to calibrate on")
    parser.add_argument("--context", type=int, default=256, help="tokens that are handed over")
    parser.add_argument("--scored", type=int, default=64, help="tokens after them")
    with kf.Coordinator() as coordinator:
        measure(parser.parse_args(), coordinator.address)


if __name__ == "__main__":
    main()
