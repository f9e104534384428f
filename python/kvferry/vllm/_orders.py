"""What the scheduler and the workers tell each other in one step."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Push:
    """More of an offer."""

    transfer_id: str
    num_tokens: int
    """Of the whole offer. The same on both servers."""
    computed: int
    """How many of them the blocks hold."""
    blocks: tuple[list[int], ...]
    """The request's block table, by cache group."""
    opens: bool
    """It is the offer's first."""
    digests: tuple[bytes, ...] = ()
    """Of the prompt, with the offer's last push."""
    adapter_path: str | None = None
    stands: bool = False
    """Once it is whole, it is a standing offer as well."""
    first_token: int | None = None
    """With the last push, for a decode server that takes the whole prompt."""

    @property
    def closes(self) -> bool:
        return bool(self.digests)


@dataclasses.dataclass(frozen=True)
class Load:
    request_id: str
    """vLLM's, on this server."""
    transfer_id: str
    num_tokens: int
    tokens: range
    """Those of them to load. A load of none only releases the sender."""
    blocks: tuple[list[int], ...]
    digests: tuple[bytes, ...]
    """Of the prompt. Two servers have the same one if they have a digest in common."""
    adapter_path: str | None = None
    sender: str | None = None
    sender_hosts_coordinator: bool = False
    fetches: bool = False
    """It reads a standing offer, or the start of one."""


@dataclasses.dataclass
class Orders:
    written: list[Push] = dataclasses.field(default_factory=list)
    """Of blocks that earlier steps have finished writing."""
    writing: list[Push] = dataclasses.field(default_factory=list)
    """Of blocks that this step writes."""
    standing: list[Push] = dataclasses.field(default_factory=list)
    """Whole standing offers, of blocks that are written too."""
    loads: list[Load] = dataclasses.field(default_factory=list)
    extensions: list[str] = dataclasses.field(default_factory=list)
    """Transfer ids that must stay open."""
    cancels: list[str] = dataclasses.field(default_factory=list)
    """Transfer ids. They may name a push or a load of the same step."""

    def __bool__(self) -> bool:
        return any(vars(self).values())


@dataclasses.dataclass
class News:
    """From some workers."""

    ended_offers: list[str] = dataclasses.field(default_factory=list)
    """Transfer ids, once for each worker."""
    unknown_adapters: set[str] = dataclasses.field(default_factory=set)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __add__(self, other: "News") -> "News":
        return News(
            self.ended_offers + other.ended_offers, self.unknown_adapters | other.unknown_adapters
        )
