"""One rank's part in the hand-over of one request."""

import collections
import dataclasses
import enum
import math
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, Final

from kvferry import _native
from kvferry._arguments import Slots, Stream, duration, integer, payload_bytes, text, token_counts
from kvferry._cache import KvCache
from kvferry._lifetime import Lifetime

# How long the main thread waits before it lets signal handlers run.
_SIGNAL_INTERVAL_S = 0.05


class State(enum.Enum):
    """A transfer leaves PENDING exactly once. From then on the engine does not touch its slots."""

    PENDING = "pending"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


class ErrorCode(enum.Enum):
    """Why a transfer did not end as done."""

    CANCELLED = "cancelled"
    TIMEOUT = "timeout"
    MISMATCH = "mismatch"
    MISSING = "missing"
    DUPLICATE = "duplicate"
    PEER_LOST = "peer_lost"
    UNREACHABLE = "unreachable"
    REFUSED = "refused"
    TRANSPORT = "transport"
    PROTOCOL = "protocol"
    CORRUPT = "corrupt"


class TransferError(RuntimeError):
    """The end of a transfer that failed or was cancelled."""

    __module__ = "kvferry"

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(message)
        self.code = code

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, str(self))


@dataclasses.dataclass(frozen=True)
class Report:
    """What a transfer has moved on this rank. Bytes count once they are in the receiver's pages."""

    path: str
    """What carried the bytes, such as "ucx/tcp". Empty if none moved."""
    payload_bytes: int
    """Bytes of the cache; where it is converted, in the narrower dtype."""
    wire_bytes: int
    """Bytes given to the transport, padding included."""
    seconds: float
    """From the call that started the transfer to its end, or to now."""
    peer: str = ""
    """The other side's instance, once it is known. Of a standing offer or a fetch, the latest."""
    waiting_seconds: float = 0.0
    """The part of `seconds` in which there was nothing to move. The rest is the path's."""
    ended: bool = False
    """The transfer has ended, so these figures are its last."""


class Later(enum.Enum):
    LATER = enum.auto()


LATER: Final = Later.LATER
"""As the payload of `Sender.open`: it will be given to `Outgoing.finish`."""


class Groups:
    """The caches of a sender or a receiver by group name. A lone cache is the group "kv"."""

    def __init__(self, given: KvCache | Mapping[str, KvCache]) -> None:
        self.lone = not isinstance(given, Mapping)
        self.caches = dict(given) if isinstance(given, Mapping) else {"kv": given}
        for name, cache in self.caches.items():
            text("a group name", name)
            if not isinstance(cache, KvCache):
                raise TypeError(f"expected a KvCache, not {type(cache).__name__}")
        # Those on the GPU first, and of these one that torch does not own.
        self._leading = max(
            self.caches.values(), key=lambda c: (c._cuda_index, c._foreign), default=None
        )

    def stream_handle(self, stream: Stream | None, group: str | None = None) -> int:
        cache = self._leading if group is None else self.caches.get(group, self._leading)
        return 0 if cache is None else cache._stream_handle(stream)


class Unreported:
    """The objects that `poll` may yet return. Holding its lock hides a transfer until it is added.

    The engine decides which ends are kept. This only makes `poll` give back the caller's own
    objects. Until the first `poll` it keeps no more ends alive than the engine does.
    """

    _MOST_BYTES = 16 << 20
    _BYTES_OF_AN_END = 1024

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._polled = False
        self._all = weakref.WeakValueDictionary[_native.Transfer, Transfer]()
        # These two keep them alive. One that has ended is in the first until it has been weighed.
        self._pending = collections.OrderedDict[_native.Transfer, Transfer]()
        self._ended = collections.OrderedDict[_native.Transfer, tuple[Transfer, int]]()
        self._ended_bytes = 0

    def add(self, transfer: "Transfer") -> None:
        # Two for each new one, so that ends are found faster than they come.
        for _ in range(0 if self._polled else min(2, len(self._pending))):
            self._weigh(next(iter(self._pending)))
        self._all[transfer._handle] = self._pending[transfer._handle] = transfer

    def take(self, native: _native.Transfer) -> "Transfer | None":
        with self.lock:
            transfer = self._all.pop(native, None)
            self._let_go(native)
            return transfer

    def begin_polling(self) -> None:
        self._polled = True

    def _weigh(self, native: _native.Transfer) -> None:
        # Not by `state`, which would tell the engine that the caller has seen the end.
        if not Report(*native.report).ended:
            self._pending.move_to_end(native)
            return
        size = self._BYTES_OF_AN_END + len(getattr(native, "payload", None) or b"")
        self._ended[native] = self._pending.pop(native), size
        self._ended_bytes += size
        while self._ended_bytes > self._MOST_BYTES:
            self._let_go(next(iter(self._ended)))

    def _let_go(self, native: _native.Transfer) -> None:
        self._pending.pop(native, None)
        self._ended_bytes -= self._ended.pop(native, (None, 0))[1]


class Transfer:
    """Keeps its sender or receiver running. Dropping it cancels nothing. Safe from any thread."""

    _handle: _native.Transfer

    def __init__(
        self,
        native: _native.Transfer,
        groups: Groups,
        lifetime: Lifetime,
        unreported: "weakref.ref[Unreported]",
    ) -> None:
        self._handle = native
        self._groups = groups
        self._lifetime = lifetime
        # Weak, so that dropping a node and its transfers closes it at once.
        self._unreported = unreported

    @property
    def request_id(self) -> str:
        return self._handle.request_id

    @property
    def state(self) -> State:
        """Never blocks."""
        return State(self._handle.state)

    @property
    def error(self) -> TransferError | None:
        """Set once the transfer has failed or been cancelled."""
        error = self._handle.error
        return None if error is None else TransferError(ErrorCode(error[0]), error[1])

    @property
    def report(self) -> Report:
        """Live while the transfer is pending."""
        return Report(*self._handle.report)

    def wait(self, timeout: float | None = None) -> None:
        """Returns when the transfer is done.

        Raises:
            TransferError: It failed or was cancelled.
            TimeoutError: It is still pending after `timeout` seconds, with its slots claimed.
        """
        done = _interruptibly(self._handle.wait, timeout)
        if unreported := self._unreported():
            unreported.take(self._handle)
        if not done:
            raise self._failure()

    def __await__(self) -> Generator[Any, None, None]:
        """`wait`, for asyncio. Cancelling the task leaves the transfer pending."""
        from kvferry._asyncio import ended  # asyncio is slow to import

        if self.state is State.PENDING:
            yield from ended(self._handle).__await__()
        self.wait(0)

    def cancel(self, wait: bool = False) -> None:
        """Ends the transfer on all ranks. With `wait`, returns when the slots are free."""
        self._handle.cancel(bool(wait))

    def __repr__(self) -> str:
        try:
            state = self.state.value
        except ValueError:
            state = "of the parent process"
        return f"<kvferry.{type(self).__name__} {self.request_id!r} {state}>"

    def _failure(self) -> TransferError:
        error = self.error
        assert error is not None
        return error


class Outgoing(Transfer):
    """A transfer on the sending side. DONE means that this rank's part is no longer needed."""

    _handle: _native.Outgoing

    @property
    def skip_tokens(self) -> int | dict[str, int] | None:
        """How many leading tokens none of this rank's receivers wants; with groups, by group.

        None until they have all reserved.
        """
        counts = self._handle.skip_tokens
        return counts["kv"] if counts is not None and self._groups.lone else counts

    def push(
        self,
        slots: Slots,
        first_token: int = 0,
        layers: Iterable[int] | None = None,
        *,
        group: str | None = None,
        stream: Stream | None = None,
    ) -> None:
        """Offers some tokens of some layers, in any order. Does nothing after the end.

        Args:
            first_token: The position in the request of the first slot's token.
            layers: Global layer numbers. By default, all that the group has on this rank.
            group: Required when there are several.
            stream: The slots are read after the work now queued on it.
        """
        self._handle.push(
            slots,
            integer("first_token", first_token, bits=63),
            None if layers is None else [integer("a layer", layer) for layer in layers],
            None if group is None else text("group", group),
            self._groups.stream_handle(stream, group),
        )

    def finish(
        self, payload: bytes | None = None, *, num_tokens: int | Mapping[str, int] | None = None
    ) -> None:
        """Ends the pushes: the transfer fails if anything wanted is missing.

        Args:
            num_tokens: The stream ends here. If that is before the reserved slots do, the receivers
                need `min_tokens`.
        """
        counts = None if num_tokens is None else token_counts("num_tokens", num_tokens)
        self._handle.finish(payload_bytes(payload), counts)


class Incoming(Transfer):
    """A transfer on the receiving side. DONE means that every wanted byte is right."""

    _handle: _native.Incoming

    @property
    def payload(self) -> bytes | None:
        """The senders' payload, once the transfer is done."""
        return self._handle.payload

    @property
    def num_tokens(self) -> int | dict[str, int] | None:
        """How many tokens came, skipped ones included, once it is done; with groups, by group."""
        counts = self._handle.num_tokens
        return counts["kv"] if counts is not None and self._groups.lone else counts

    def wait_layer(self, layer: int, timeout: float | None = None) -> None:
        """Returns when a layer, by its global number, has arrived. Raises as `wait` does."""
        number = integer("layer", layer)
        if not _interruptibly(lambda limit: self._handle.wait_layer(number, limit), timeout):
            raise self._failure()


def _interruptibly(wait: Callable[[float | None], bool], timeout: float | None) -> bool:
    """Calls `wait(timeout)`, in steps on the main thread, so that Ctrl-C gets through."""
    left = math.inf if timeout is None else duration("timeout", timeout)
    if threading.current_thread() is threading.main_thread():
        deadline = time.monotonic() + left
        while left > _SIGNAL_INTERVAL_S:
            try:
                return wait(_SIGNAL_INTERVAL_S)
            except TimeoutError:
                left = max(0.0, deadline - time.monotonic())
    try:
        return wait(None if left == math.inf else left)
    except TimeoutError as error:  # which names only the last step
        raise TimeoutError(f"{str(error).rpartition(' after ')[0]} after {timeout:g} s") from None
