"""What the scheduler tells the workers in one step."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class HandOver:
    """One request's offer or load."""

    request_id: str
    """vLLM's, on this server."""
    transfer_id: str
    """kvferry's, on both."""
    num_tokens: int
    """The same on both servers."""
    tokens: range
    """Those of them to offer or load. A load of none only releases the sender."""
    blocks: tuple[list[int], ...]
    """The request's block table, by cache group."""
    digests: tuple[bytes, ...]
    """Of the prompt. Two servers have the same one if they have a digest in common."""
    adapter_path: str | None = None


@dataclasses.dataclass
class Orders:
    offers: list[HandOver] = dataclasses.field(default_factory=list)
    loads: list[HandOver] = dataclasses.field(default_factory=list)
    extensions: list[str] = dataclasses.field(default_factory=list)
    """Transfer ids whose offers must stay open."""
    cancels: list[str] = dataclasses.field(default_factory=list)
    """Transfer ids. They may name a load of the same step."""

    def __bool__(self) -> bool:
        return bool(self.offers or self.loads or self.extensions or self.cancels)
