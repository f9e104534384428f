"""One process prefills a prompt with a real model, and another decodes from the KV it is sent.

    python examples/prefill_decode.py
    python examples/prefill_decode.py --prefill-tp 3 --decode-tp 2 --decode-page-size 5 \\
        --decode-axes "page layer kv head token dim"

It needs torch and transformers. The model is not sharded, but its KV cache is: a process keeps one
pool, and one sender or receiver, for each tensor-parallel rank of its side.
"""

import argparse
import math
import multiprocessing
import sys
from typing import Any

import torch

import kvferry as kf

REQUEST = "request-1"
TIMEOUT_S = 300
AXES = ["layer", "kv", "page", "token", "head", "dim"]


class Model:
    """A Llama-style model from Hugging Face, or a small one with seeded random weights."""

    def __init__(self, args: argparse.Namespace) -> None:
        import transformers as hf

        self.tokenizer: Any = None
        if args.model == "random":
            torch.manual_seed(0)
            config = hf.LlamaConfig(
                vocab_size=256,
                hidden_size=192,
                intermediate_size=384,
                num_hidden_layers=4,
                num_attention_heads=6,
                initializer_range=0.2,
            )
            net = hf.LlamaForCausalLM(config)
            self.prompt: list[int] = list(args.prompt.encode())
        else:
            net = hf.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
            self.tokenizer = hf.AutoTokenizer.from_pretrained(args.model)
            text = args.prompt
            if self.tokenizer.chat_template:
                text = self.tokenizer.apply_chat_template(
                    [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
                )
            self.prompt = self.tokenizer.encode(text)
        self.net: Any = net.to(args.device).eval()
        self.new_cache: Any = hf.DynamicCache

    @torch.no_grad()
    def generate(self, tokens: list[int], past: Any, count: int) -> list[int]:
        """The `count` most likely tokens after those in `past` and `tokens`."""
        generated: list[int] = []
        for _ in range(count):
            inputs = torch.tensor([generated[-1:] or tokens], device=self.net.device)
            logits = self.net(inputs, past_key_values=past, use_cache=True).logits
            generated.append(int(logits[0, -1].argmax()))
        return generated

    def show(self, tokens: list[int]) -> str:
        return repr(self.tokenizer.decode(tokens) if self.tokenizer else tokens)


class Rank:
    """One rank's paged pool, with the prompt on shuffled pages."""

    def __init__(self, model: Model, axes: str, page_size: int, rank: int, tp: int, seed: int):
        config, tokens = model.net.config, len(model.prompt)
        total_heads = config.num_key_value_heads
        first_head = rank * total_heads // tp
        self.heads = slice(first_head, max(first_head + 1, (rank + 1) * total_heads // tp))
        sizes = {
            "layer": config.num_hidden_layers,
            "kv": 2,
            "page": 4 * math.ceil(tokens / page_size),
            "token": page_size,
            "head": self.heads.stop - first_head,
            "dim": config.head_dim,
        }
        pool = torch.zeros([sizes[axis] for axis in axes.split()], device=model.net.device)
        self.cache = kf.KvCache(pool, axes=axes, tp_rank=rank, tp_size=tp, total_heads=total_heads)
        self.pool = pool.permute([axes.split().index(axis) for axis in AXES])

        table = torch.randperm(sizes["page"], generator=torch.Generator().manual_seed(seed + rank))
        positions = torch.arange(tokens)
        pages, offsets = table[positions // page_size], positions % page_size
        self.slots = pages * page_size + offsets
        self.where = pages.to(pool.device), offsets.to(pool.device)

    def store(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Takes transformers' [batch, head, token, dim]."""
        for plane, states in zip(self.pool[layer], (keys, values), strict=True):
            plane[self.where] = states[0, self.heads].transpose(0, 1)

    def load(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        for plane, states in zip(self.pool[layer], (keys, values), strict=True):
            states[0, self.heads] = plane[self.where].transpose(0, 1)


def prefill(args: argparse.Namespace, coordinator: str) -> None:
    model = Model(args)
    ranks = [
        Rank(model, args.prefill_axes, args.prefill_page_size, rank, args.prefill_tp, seed=100)
        for rank in range(args.prefill_tp)
    ]
    senders = [kf.Sender(r.cache, coordinator, args.model, instance="prefill") for r in ranks]
    transfers = [
        sender.open(REQUEST, len(model.prompt), timeout=TIMEOUT_S, payload=kf.LATER)
        for sender in senders
    ]
    past = model.new_cache()

    def push_layer(attention: Any, *_: object) -> None:
        layer = attention.layer_idx
        for rank, outgoing in zip(ranks, transfers, strict=True):
            rank.store(layer, past.layers[layer].keys, past.layers[layer].values)
            outgoing.push(rank.slots, layers=[layer])  # travels while the next layer is computed

    for block in model.net.model.layers:
        block.self_attn.register_forward_hook(push_layer)
    [first_token] = model.generate(model.prompt, past, 1)

    for outgoing in transfers:
        outgoing.finish(payload=first_token.to_bytes(4, "little"))
    for outgoing in transfers:
        outgoing.wait()


def decode(model: Model, ranks: list[Rank], first_token: int, count: int) -> list[int]:
    """Goes on from whatever the pools hold. The prompt is not run here."""
    config, past = model.net.config, model.new_cache()
    shape = (2, 1, config.num_key_value_heads, len(model.prompt), config.head_dim)
    for layer in range(config.num_hidden_layers):
        keys, values = torch.zeros(shape, device=model.net.device)
        for rank in ranks:
            rank.load(layer, keys, values)
        past.update(keys, values, layer)
    return [first_token, *model.generate([first_token], past, count - 1)]


def receive(args: argparse.Namespace, coordinator: str, ranks: list[Rank]) -> int:
    """Fills the pools, and returns the first token."""
    receivers = [kf.Receiver(r.cache, coordinator, args.model, instance="decode") for r in ranks]
    transfers = [
        receiver.receive(REQUEST, rank.slots, timeout=TIMEOUT_S)
        for receiver, rank in zip(receivers, ranks, strict=True)
    ]
    for number, incoming in enumerate(transfers):
        incoming.wait()
        print(f"rank {number}: {incoming.report.payload_bytes} bytes by {incoming.report.path}")
    payload = transfers[0].payload
    assert payload is not None
    return int.from_bytes(payload, "little")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help='or "random": no download')
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--tokens", type=int, default=16, help="how many to generate")
    add(
        "--prompt",
        default="The ferry Marigold leaves Oban at seven and reaches the island of Barra at noon. "
        "What is the name of the ferry that goes to Barra?",
    )
    for side in ("prefill", "decode"):
        add(f"--{side}-axes", default=" ".join(AXES), help="the pool's axes, in memory order")
        add(f"--{side}-page-size", type=int, default=16)
        add(f"--{side}-tp", type=int, default=1, help="ranks that share the KV heads")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    with kf.Coordinator() as coordinator:
        prefiller = multiprocessing.get_context("spawn").Process(
            target=prefill, args=(args, coordinator.address), daemon=True
        )
        prefiller.start()
        model = Model(args)
        ranks = [
            Rank(model, args.decode_axes, args.decode_page_size, rank, args.decode_tp, seed=200)
            for rank in range(args.decode_tp)
        ]
        undivided = model.generate(model.prompt, model.new_cache(), args.tokens)
        without_transfer = decode(model, ranks, undivided[0], args.tokens)
        first_token = receive(args, coordinator.address, ranks)
        with_transfer = decode(model, ranks, first_token, args.tokens)
        prefiller.join()

    print("undivided:       ", model.show(undivided))
    print("with transfer:   ", model.show(with_transfer))
    print("without transfer:", model.show(without_transfer))
    if with_transfer != undivided or prefiller.exitcode != 0:
        sys.exit("the hand-over failed")


if __name__ == "__main__":
    main()
