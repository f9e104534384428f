"""What every engine is asked to move: requests between shuffled pages of two pools."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

IN_FLIGHT = 4
REQUESTS_PER_POOL = 10
# An engine that takes a descriptor per page has the same rate for any number of pages, and would
# take minutes over the million small ones of a standard request.
MOST_DESCRIPTORS = {"NIXL": 8192, "Mooncake": 2048}

# Planes, and the bytes of one token in each.
SHAPES = {
    "llama3-8b": (64, 2048),
    "llama3-70b-tp8": (160, 256),
    "deepseek-v3": (61, 1152),
    "vllm-blocks": (32, 4096),
}

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Case:
    """A pool is the array [plane][page][byte]; a block is one page of one plane."""

    shape: str
    page_size: int
    planes: int
    block_bytes: int
    request_pages: int
    # As `kvferry bench` names it, and how many adjacent pages that keeps together.
    placement: str
    run_pages: int

    @classmethod
    def sample(cls, engine: str, row: dict[str, Any]) -> "Case":
        """The case of one of kvferry's rows, with no more pages than the engine gets."""
        shape, page_size, tokens = row["shape"], row["page_size"], row["tokens"]
        planes, row_bytes = SHAPES[shape]
        pages = min(-(-tokens // page_size), MOST_DESCRIPTORS[engine] // planes)
        run_pages = {"shuffled": 1, "runs of 4": min(4, pages), "one run": pages}[row["case"]]
        pages -= pages % run_pages
        return cls(shape, page_size, planes, row_bytes * page_size, pages, row["case"], run_pages)

    @property
    def pool_pages(self) -> int:
        return REQUESTS_PER_POOL * self.request_pages

    @property
    def request_bytes(self) -> int:
        return self.planes * self.request_pages * self.block_bytes

    @property
    def pool_bytes(self) -> int:
        return REQUESTS_PER_POOL * self.request_bytes

    def blocks(self, seed: int, requests: int, *, sender: bool) -> Indices:
        """The block numbers of each request on one side, as [request][plane * page]."""
        runs = np.arange(self.pool_pages).reshape(-1, self.run_pages)
        shuffled = np.random.default_rng([seed, sender]).permutation(runs)
        pages = shuffled.reshape(REQUESTS_PER_POOL, 1, -1)[:requests]
        first_blocks = np.arange(self.planes).reshape(1, -1, 1) * self.pool_pages
        return (first_blocks + pages).reshape(requests, -1)


class Memory:
    """Room for a pool on the host or the first GPU. A sender's holds seeded random words."""

    def __init__(self, size: int, *, gpu: bool, sender: bool) -> None:
        self.size = size
        self.gpu = gpu
        self._sent: Any
        if gpu:
            import torch

            torch.manual_seed(0)
            self._sent = torch.empty(size // 8, dtype=torch.int64, device="cuda").random_()
            self._words = self._sent if sender else torch.zeros_like(self._sent)
            self.address = self._words.data_ptr()
            torch.cuda.synchronize()
        else:
            self._sent = np.random.default_rng(0).bit_generator.random_raw(size // 8)
            self._words = self._sent if sender else np.full_like(self._sent, 1)
            self.address = self._words.ctypes.data

    def verify(self, case: Case, sources: Indices, destinations: Indices) -> None:
        def blocks(words: Any) -> Any:
            return words[: case.pool_bytes // 8].reshape(-1, case.block_bytes // 8)

        sent, received = blocks(self._sent), blocks(self._words)
        pieces = len(sources) * (1 if self.gpu else case.planes)
        for source, destination in zip(
            sources.reshape(pieces, -1), destinations.reshape(pieces, -1), strict=True
        ):
            if not (sent[source] == received[destination]).all():
                raise RuntimeError("the bytes that arrived differ from those sent")
