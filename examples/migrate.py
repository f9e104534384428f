"""A running request moves from one process to another, and goes on decoding while it does.

    python examples/migrate.py
    python examples/migrate.py --contexts 128 512 2048 --repeats 5

For each length of context it checks that the text equals an unmoved run's, and prints the pause:
from the source's last step until the target can take the next. Beside it stands the pause of a
request that is stopped first and then sent. It needs torch and transformers.
"""

import argparse
import math
import multiprocessing
import statistics
import struct
import sys
import time
from multiprocessing.connection import Connection

import torch
from prefill_decode import Model

import kvferry as kf

PAGE_SIZE = 16
TIMEOUT_S = 300
FILLER = "The sea is calm, and gulls follow the boats out of the harbour. "
# The token to go on from, and when the source stopped. Both processes read one clock.
PAYLOAD = struct.Struct("<qd")


class Engine:
    """Decodes one request straight from a paged pool, and has the node that moves it."""

    def __init__(self, args: argparse.Namespace, coordinator: str, name: str) -> None:
        self.model = Model(args)
        config = self.model.net.config
        capacity = max(args.contexts) + args.tokens
        table = torch.randperm(math.ceil(capacity / PAGE_SIZE))
        self.pages = kf.Pages(table.tolist(), capacity)
        self.slots = (table[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten()
        page = PAGE_SIZE, config.num_key_value_heads, config.head_dim
        self.pool = torch.zeros(config.num_hidden_layers, 2, len(table), *page, device=args.device)
        cache = kf.KvCache(self.pool, "layer kv page token head dim")
        self.node = kf.Node(cache, coordinator, args.model, instance=name)
        self.length = 0

    @torch.no_grad()
    def step(self, tokens: list[int]) -> int:
        """Adds tokens to the cache, and returns the most likely next one."""
        start, self.length = self.length, self.length + len(tokens)
        positions = torch.arange(self.length, device=self.pool.device)
        output = self.model.net(
            torch.tensor([tokens], device=self.pool.device),
            position_ids=positions[None, start:],
            attention_mask=(positions <= positions[start:, None])[None, None],
            past_key_values=self,
            logits_to_keep=1,
        )
        return int(output.logits[0, -1].argmax())

    def decode(self, token: int, count: int) -> list[int]:
        tokens = [token]
        for _ in range(count):
            tokens.append(self.step(tokens[-1:]))
        return tokens[1:]

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: object, **__: object
    ) -> list[torch.Tensor]:
        """What transformers asks of a cache: takes new [1, head, token, dim], and returns all."""
        slots = self.slots[: self.length]
        planes = self.pool[layer].flatten(1, 2)
        for plane, states in zip(planes, (keys, values), strict=True):
            plane[slots[-states.shape[2] :]] = states[0].transpose(0, 1)
        return [plane[slots].transpose(0, 1)[None] for plane in planes]


def emigrate(engine: Engine, request: str, token: int, steps: int, live: bool) -> list[int]:
    """Takes `steps` more steps, and leaves the rest to the target."""
    outgoing = engine.node.open(request, timeout=TIMEOUT_S, payload=kf.LATER)
    generated, pushed = [], 0
    for _ in range(steps):
        if live:
            outgoing.push(engine.pages[pushed : engine.length], pushed)
            pushed = engine.length
        generated.append(token := engine.step([token]))
    stopped = time.monotonic()
    outgoing.push(engine.pages[pushed : engine.length], pushed)
    outgoing.finish(PAYLOAD.pack(token, stopped), num_tokens=engine.length)
    outgoing.wait()
    return generated


def immigrate(args: argparse.Namespace, coordinator: str, router: Connection) -> None:
    """The target. Told of a request, it answers with the pause and the rest of the text."""
    engine = Engine(args, coordinator, "target")
    for request, context in iter(router.recv, None):
        engine.pool.zero_()
        end = context + args.tokens
        incoming = engine.node.receive(
            request, engine.pages[:end], sender="source", min_tokens=context, timeout=TIMEOUT_S
        )
        router.send("reserved")
        incoming.wait()
        assert incoming.payload is not None
        assert isinstance(incoming.num_tokens, int)
        token, stopped = PAYLOAD.unpack(incoming.payload)
        pause = time.monotonic() - stopped
        engine.length = incoming.num_tokens
        router.send((pause, engine.decode(token, end - engine.length)))


def compare(args: argparse.Namespace, engine: Engine, target: Connection, context: int) -> None:
    engine.length = 0
    model = engine.model
    filler = model.tokenizer.encode(FILLER) if model.tokenizer else list(FILLER.encode())
    first = engine.step((filler * context + model.prompt)[-context:])
    unmoved = engine.decode(first, args.tokens)
    pauses: dict[bool, list[float]] = {True: [], False: []}
    for number, live in enumerate([True, False] * args.repeats):
        request = f"request-{context}-{number}"
        target.send((request, context))
        target.recv()
        engine.length = context
        before = emigrate(engine, request, first, args.steps, live)
        pause, after = target.recv()
        pauses[live].append(1000 * pause)
        if before + after != unmoved:
            sys.exit(f"moved, it said {model.show(before + after)}, not {model.show(unmoved)}")
    print(
        f"{context} tokens: paused {statistics.median(pauses[True]):.2f} ms; "
        f"stopped and then sent, {statistics.median(pauses[False]):.2f} ms; "
        f"the same text: {model.show([first, *unmoved])}"
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help='or "random": no download')
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--contexts", type=int, nargs="+", default=[128, 1024], help="lengths in tokens")
    add("--tokens", type=int, default=10, help="how many to decode")
    add("--steps", type=int, default=4, help="how many of them the source decodes")
    add("--repeats", type=int, default=1, help="of each move; the median is printed")
    add(
        "--prompt",
        default="The ferry Marigold leaves Oban at seven and reaches the island of Barra at noon. "
        "What is the name of the ferry that goes to Barra?",
        help="the end of the context",
    )
    args = parser.parse_args()
    if not 0 <= args.steps < args.tokens or min(args.repeats, *args.contexts) < 1:
        parser.error("--steps must be less than --tokens, and the other numbers positive")
    return args


def main() -> None:
    args = parse_arguments()
    with kf.Coordinator() as coordinator:
        target, far_end = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(
            target=immigrate, args=(args, coordinator.address, far_end), daemon=True
        )
        process.start()
        far_end.close()
        engine = Engine(args, coordinator.address, "source")
        for context in dict.fromkeys(args.contexts):
            compare(args, engine, target, context)
        target.send(None)
        process.join()


if __name__ == "__main__":
    main()
