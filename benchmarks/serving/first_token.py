"""Times a reply's first and second token from one server, and from pairs with each connector.

    python benchmarks/serving/first_token.py {vllm,sglang} RESULTS [-- OPTIONS OF EACH SERVER]

Needs the engine, kvferry and NIXL, and about 55 GiB of one GPU. Every row is printed and added to
RESULTS/rows.jsonl as it is measured, beside the servers' logs. The engine's page in docs/ has the
method.
"""

import argparse
import asyncio
import contextlib
import json
import pathlib
import random
import re
import signal
import statistics
import sys
import time
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import sglang_site

import vllm_site
from servers import VOCABULARY, Setup, Site

_SITES = {"sglang": sglang_site.Site, "vllm": vllm_site.Site}
_TIMED_TOKENS = 4
_LOAD_PROMPT, _LOAD_TOKENS, _LOAD_PER_S, _MOST_LOAD_AT_ONCE = 1024, 16, 8, 6
# A pair computes the prompt's last token with other kernels than one server does. With a wrong
# cache, other tokens are the likeliest altogether.
_TOLERANCE = 0.25


def new_prompt(length: int, *seed: object) -> list[int]:
    """The same for every setup, and never one that a prefix cache has."""
    return random.Random(str((length, *seed))).choices(range(3, VOCABULARY), k=length)


class Client:
    def __init__(self, session: aiohttp.ClientSession, site: Site, setup: Setup) -> None:
        self._session = session
        self._site = site
        self.setup = setup

    async def wait_until_up(self) -> None:
        for server in self.setup.servers:
            while True:
                if server.process.poll() is not None:
                    raise RuntimeError("a server did not start")
                with contextlib.suppress(aiohttp.ClientError):
                    async with self._session.get(server.url + server.ready_path) as reply:
                        if reply.ok:
                            break
                await asyncio.sleep(0.2)

    async def likeliest(self, prompt: list[int]) -> dict[str, float]:
        """Without a stream, they are the decode server's."""
        async with self._post(self._body(prompt, self._site.CHECKED_TOKENS, logprobs=20)) as reply:
            return self._site.likeliest_in(json.loads(await reply.read()))

    async def stream(self, prompt: list[int], tokens: int) -> tuple[list[float], list[str]]:
        """The milliseconds until each token, and the tokens."""
        body = self._body(prompt, tokens, stream=True)
        times: list[float] = []
        words: list[str] = []
        start = time.perf_counter()
        async with self._post(body) as reply:
            async for line in reply.content:
                now = time.perf_counter()
                if line.startswith(b"data: {"):
                    if "error" in (event := json.loads(line[6:])):
                        raise RuntimeError(event["error"])
                    words = self._site.words_with(event, words)
                    times += [1000 * (now - start)] * (len(words) - len(times))
        if len(words) < 2:
            raise RuntimeError(f"the reply is only {words}")
        return times, words

    async def decode_counts(self) -> dict[str, float]:
        """Prompt tokens by their source, and bytes by their path."""
        if self.setup.decode is None:
            return {}
        async with self._session.get(f"{self.setup.decode.url}/metrics") as reply:
            pattern = r'^vllm:(?:prompt_tokens_by_source|kvferry_bytes)_total.*?(?:source|path)="'
            found = re.findall(pattern + r'(.*?)".* (\S+)$', await reply.text(), re.MULTILINE)
        return {label: float(value) for label, value in found}

    def _body(self, prompt: list[int], tokens: int, **options: Any) -> bytes:
        # Setups may share servers, so each has a salt of its own.
        return json.dumps(self._site.body(prompt, self.setup.name, tokens, **options)).encode()

    def _post(self, body: bytes) -> Any:
        url = self.setup.servers[-1].url + self._site.PATH
        headers = {"Content-Type": "application/json"}
        return self._session.post(url, data=body, headers=headers, raise_for_status=True)


@contextlib.asynccontextmanager
async def other_requests(client: Client, length: int) -> AsyncIterator[None]:
    """They arrive at the same random times for every setup, unless too many are under way."""
    requests: list[asyncio.Task[object]] = []

    async def arrive() -> None:
        draw = random.Random(length)
        while True:
            if sum(not request.done() for request in requests) < _MOST_LOAD_AT_ONCE:
                prompt = new_prompt(_LOAD_PROMPT, "load", length, len(requests))
                requests.append(asyncio.create_task(client.stream(prompt, _LOAD_TOKENS)))
            await asyncio.sleep(draw.expovariate(_LOAD_PER_S))

    arrivals = asyncio.create_task(arrive())
    try:
        yield
    finally:
        arrivals.cancel()
        await asyncio.gather(*requests)


class Comparison:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        # The single server's.
        self._likeliest: dict[int, dict[str, float]] = {}
        self._words: dict[tuple[int, bool, int], list[str]] = {}

    async def measure(self, client: Client, length: int, loaded: bool) -> dict[str, Any]:
        row: dict[str, Any] = {} if loaded else {"logprob_error": await self._check(client, length)}
        before = await client.decode_counts()
        samples, same = [], 0
        async with other_requests(client, length) if loaded else contextlib.nullcontext():
            deadline = time.monotonic() + self._options.seconds
            for number in range(self._options.repeats):
                await asyncio.sleep(0.05)
                times, words = await client.stream(
                    new_prompt(length, loaded, number), _TIMED_TOKENS
                )
                samples.append([round(ms, 1) for ms in times[:2]])
                same += self._words.setdefault((length, loaded, number), words) == words
                if time.monotonic() > deadline:
                    break
        counts = {k: n - before.get(k, 0) for k, n in (await client.decode_counts()).items()}
        row["right"] = row.get("logprob_error", 0) <= _TOLERANCE and (
            not counts or counts.get("external_kv_transfer", 0) >= len(samples) * (length - 1)
        )
        first, second = (round(statistics.median(ms), 1) for ms in zip(*samples, strict=True))
        row |= {"same_tokens": f"{same}/{len(samples)}", "decode": counts, "samples": samples}
        return {"first_ms": first, "second_ms": second, **row}

    async def _check(self, client: Client, length: int) -> float:
        """Also warms up, and has the proxy ask the decode server what it can do."""
        await client.stream(new_prompt(min(length, _LOAD_PROMPT), "warm", length), _TIMED_TOKENS)
        ours = await client.likeliest(new_prompt(length, "check"))
        wanted = self._likeliest.setdefault(length, ours)
        best = sorted(wanted, key=wanted.__getitem__)[-3:]
        return round(max(abs(ours.get(token, -100) - wanted[token]) for token in best), 3)


async def compare(site: Site, setups: list[Setup], options: argparse.Namespace) -> bool:
    """Whether every row is right. A setup that fails is left out from then on."""
    comparison, failed, right = Comparison(options), set(), True
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(keepalive_timeout=2)
    ) as session:
        clients = [Client(session, site, setup) for setup in setups]
        starts = [asyncio.wait_for(client.wait_until_up(), options.patience) for client in clients]
        await asyncio.gather(*starts, return_exceptions=True)
        # Rows that are compared follow each other, as a GPU's clock drifts with its temperature.
        cells = [(c, n, load) for load in (False, True) for n in options.lengths for c in clients]
        for client, length, loaded in cells:
            if (name := client.setup.name) in failed:
                continue
            row = {"setup": name, "tokens": length, "loaded": loaded}
            try:
                measuring = comparison.measure(client, length, loaded)
                row |= await asyncio.wait_for(measuring, options.seconds + options.slack)
            except (aiohttp.ClientError, asyncio.TimeoutError, RuntimeError) as error:
                row["error"] = repr(error)
                failed.add(name)
            right = right and bool(row.get("right"))
            with (options.results / "rows.jsonl").open("a") as rows:
                print(json.dumps(row), file=rows)
            print(
                *(f"{k}={v}" for k, v in row.items() if k not in ("samples", "decode")), flush=True
            )
            if "single" in failed:
                break
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine", choices=_SITES)
    parser.add_argument("results", type=pathlib.Path)
    parser.add_argument("serve_options", nargs="*")
    parser.add_argument("--pairs", nargs="+", help="by default, all that the engine's site has")
    parser.add_argument("--lengths", nargs="+", type=int, default=[128, 1024, 4096, 16000])
    parser.add_argument("--repeats", type=int, default=9, help="the most requests for a row")
    parser.add_argument("--seconds", type=float, default=3, help="after which a row takes no more")
    parser.add_argument("--slack", type=float, default=60, help="seconds more until it fails")
    parser.add_argument("--patience", type=float, default=600, help="seconds for a server's start")
    parser.add_argument("--model", type=json.loads, default={}, help="changes to config.json")
    options = parser.parse_intermixed_args()
    kind = _SITES[options.engine]
    if unknown := set(options.pairs or ()) - set(kind.PAIRS):
        parser.error(f"{', '.join(unknown)} is not among {', '.join(kind.PAIRS)}")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with kind(options.results, options.model, options.serve_options) as site:
        setups = [site.start(name) for name in ("single", *(options.pairs or kind.PAIRS))]
        sys.exit(0 if asyncio.run(compare(site, setups, options)) else 1)


if __name__ == "__main__":
    main()
