"""Nodes and the coordinator."""

import os
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar, cast

from kvferry import _log, _native
from kvferry._arguments import (
    Slots,
    Stream,
    duration,
    flag,
    integer,
    payload_bytes,
    text,
    token_counts,
)
from kvferry._cache import KvCache
from kvferry._lifetime import Lifetime
from kvferry._transfer import LATER, Groups, Incoming, Later, Outgoing, Transfer, Unreported

_ANY_LOOPBACK_PORT = "127.0.0.1:0"
_DEFAULT_TIMEOUT_S = 30.0
_DRAIN_STEP_S = 0.05

_Path = str | os.PathLike[str]
_TransferT = TypeVar("_TransferT", bound=Transfer)
_KindT = TypeVar("_KindT", bound=Transfer)
_Self = TypeVar("_Self", bound="_Closing")


def _optional(name: str, value: str | None) -> str:
    return "" if value is None else text(name, value)


def _path(name: str, value: _Path | None) -> str:
    return _optional(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


def _addresses(coordinator: str | Sequence[str]) -> str:
    if isinstance(coordinator, list | tuple):
        return ",".join(text("coordinator", address) for address in coordinator)
    return text("coordinator", coordinator)


class _Closing:
    _lifetime: Lifetime

    def close(self) -> None:
        """Stops serving."""
        self._lifetime.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Coordinator(_Closing):
    """Pairs offers with reservations and records who holds which pages, on a thread of its own.

    Args:
        listen: `host:port` or `[v6]:port`. Port 0 takes a free one.
        token, token_file, insecure, metrics: As for a sender or receiver.
    """

    def __init__(
        self,
        listen: str = _ANY_LOOPBACK_PORT,
        *,
        token: str | None = None,
        token_file: _Path | None = None,
        insecure: bool = False,
        metrics: str | None = None,
    ) -> None:
        _log.follow_logger()
        self._handle = _native.Coordinator(
            text("listen", listen),
            _optional("token", token),
            flag("insecure", insecure),
            _optional("metrics", metrics),
            _path("token_file", token_file),
        )
        self._lifetime = Lifetime(self._handle)

    @property
    def address(self) -> str:
        """What to give to senders and receivers as `coordinator`."""
        return self._handle.address


class _Node(_Closing, Generic[_TransferT]):
    def __init__(
        self,
        cache: KvCache | Mapping[str, KvCache],
        coordinator: str | Sequence[str],
        model: str,
        *,
        instance: str | None = None,
        transport: str = "auto",
        listen: str = _ANY_LOOPBACK_PORT,
        advertise: str | None = None,
        lease: float = 5.0,
        staging_bytes: int | None = None,
        max_sms: int | None = None,
        checksum: bool = False,
        compression: str = "auto",
        token: str | None = None,
        token_file: _Path | None = None,
        encrypt: bool = True,
        convert: bool = False,
        insecure: bool = False,
        metrics: str | None = None,
    ) -> None:
        """
        Args:
            cache: One cache, or the caches of a hybrid model by group name.
            coordinator: Its address, or those of it and its standbys. It need not be up yet.
            model: Must be equal on both sides. Name the weights, not only the architecture.
            instance: The name that the ranks of one replica share. Required when there are several.
            transport: "mapped" (one machine), "ucx", "tcp", "nccl", or "auto": the fastest of the
                first three that works.
            listen: Where peers reach this node. Data travels through the same network interface.
            advertise: Where peers are to dial, if not at `listen`. Port 0 stands for `listen`'s.
            lease: A peer that stays silent for this many seconds is lost.
            staging_bytes: The most staging memory to take of each kind, host and GPU.
            max_sms: The most multiprocessors that one gather or scatter occupies.
            checksum: Checks every chunk from page to page. On if either side asks.
            compression: Lossless. "on" if either side asks; else "off" if either does; "auto"
                compresses where the link proves slower than the codec.
            token: Authenticates and encrypts the control links. By default KVFERRY_TOKEN.
            token_file: In its place, a file of tokens, one a line, which is read again when it
                changes. By default KVFERRY_TOKEN_FILE.
            encrypt: With a token, whether "tcp" encrypts cache bytes too. On unless both say no.
            convert: Receive other dtypes and scales than the cache's own, among bfloat16, float16
                and FP8.
            insecure: Without a token, lets in other users and allows listening beyond loopback.
            metrics: Where to serve /metrics, /healthz and /readyz, to anyone who can reach it.
        """
        self._groups = Groups(cache)
        sends, receives = isinstance(self, _Sending), isinstance(self, _Receiving)
        for name, group in self._groups.caches.items():
            if receives and group._read_only:
                raise ValueError(
                    f"a receiver writes to its cache, but a tensor of {name!r} is read-only "
                    "or broadcast"
                )
        options = _native.Options(
            coordinator=_addresses(coordinator),
            model=text("model", model),
            instance=_optional("instance", instance),
            transport=text("transport", transport),
            listen=text("listen", listen),
            advertise=_optional("advertise", advertise),
            encrypt=flag("encrypt", encrypt),
            convert=flag("convert", convert),
            lease=duration("lease", lease, positive=True),
            staging_bytes=integer("staging_bytes", staging_bytes or 0, bits=63),
            max_sms=integer("max_sms", max_sms or 0),
            checksum=flag("checksum", checksum),
            compression=text("compression", compression),
            token=_optional("token", token),
            token_file=_path("token_file", token_file),
            insecure=flag("insecure", insecure),
            metrics=_optional("metrics", metrics),
        )
        caches = {name: cache._native for name, cache in self._groups.caches.items()}
        _log.follow_logger()
        self._handle = _native.Node(sends, receives, caches, options)
        self._lifetime = Lifetime(self._handle, self._groups)
        self._unreported = Unreported()

    def poll(self) -> list[_TransferT]:
        """Transfers that have ended and that no `wait` or `poll` has reported.

        From the first call on, all are kept. That one raises RuntimeError if it comes too late for
        an end that the caller has never seen.
        """
        with self._unreported.lock:
            self._unreported.begin_polling()
            outgoing, incoming = self._handle.poll()
            ended: list[tuple[type[Transfer], _native.Transfer]]
            ended = [*((Outgoing, n) for n in outgoing), *((Incoming, n) for n in incoming)]
            return [
                cast(_TransferT, self._unreported.take(native) or self._wrap(kind, native))
                for kind, native in ended
            ]

    def fileno(self) -> int:
        """For `select` and the like: it is readable while `poll` has something to return.

        Neither read nor close it. From the first call on, all ends are kept for `poll`.
        """
        with self._unreported.lock:
            self._unreported.begin_polling()
            return self._handle.descriptor()

    def cancel(self, request_id: str) -> None:
        """Cancels a request on all ranks, even before this one has slots for it."""
        self._handle.cancel(text("request_id", request_id))

    def extend(self, request_id: str, seconds: float) -> None:
        """Moves a request's deadline on all ranks to at least `seconds` from now."""
        self._handle.extend(text("request_id", request_id), duration("seconds", seconds))

    def drain(self, timeout: float = 0.0) -> bool:
        """Shows as draining and starts no more transfers, from now on.

        Waits up to `timeout` seconds for the pending ones, cancels none, and says whether all have
        ended.
        """
        deadline = time.monotonic() + duration("timeout", timeout)
        # In steps, so that Ctrl-C gets through.
        while (left := deadline - time.monotonic()) > _DRAIN_STEP_S:
            if self._handle.drain(_DRAIN_STEP_S):
                return True
        return self._handle.drain(max(left, 0.0))

    def close(self, drain: float = 0.0) -> None:
        """Lets pending transfers run for up to `drain` seconds, cancels the rest and stops.

        When it returns, no slot is claimed.
        """
        seconds = duration("drain", drain)
        try:
            if seconds > 0:
                self.drain(seconds)
        finally:
            self._handle.close()
            _log.flush()

    def _wrap(self, kind: type[_KindT], native: _native.Transfer) -> _KindT:
        return kind(native, self._groups, self._lifetime, weakref.ref(self._unreported))

    def _track(self, kind: type[_KindT], native: _native.Transfer) -> _KindT:
        self._unreported.add(transfer := self._wrap(kind, native))
        return transfer


class _Sending(_Node[_TransferT]):
    def send(
        self,
        request_id: str,
        slots: Slots | dict[str, Slots],
        *,
        timeout: float = _DEFAULT_TIMEOUT_S,
        payload: bytes | None = None,
        stream: Stream | None = None,
    ) -> Outgoing:
        """Offers a whole request.

        Args:
            slots: One per token, negative where this side lacks the token. With groups, a dict.
            timeout: Seconds after which the transfer fails.
            payload: Up to 1 MiB of opaque bytes for the receivers.
            stream: The slots are read after the work now queued on it. By default, torch's current
                stream. A GPU cache that is not torch's needs one. Host memory must be ready.
        """
        with self._unreported.lock:
            return self._track(
                Outgoing,
                self._handle.send(
                    text("request_id", request_id),
                    slots,
                    duration("timeout", timeout, positive=True),
                    self._groups.stream_handle(stream),
                    payload_bytes(payload),
                ),
            )

    def publish(
        self,
        request_id: str,
        slots: Slots | dict[str, Slots],
        *,
        timeout: float = 600.0,
        payload: bytes | None = None,
        stream: Stream | None = None,
    ) -> Outgoing:
        """Makes a standing offer, which any number of instances `fetch`. Arguments as for `send`.

        It ends only by its cancel, its deadline or this node's close. Each rank publishes for
        itself.
        """
        with self._unreported.lock:
            return self._track(
                Outgoing,
                self._handle.publish(
                    text("request_id", request_id),
                    slots,
                    duration("timeout", timeout, positive=True),
                    self._groups.stream_handle(stream),
                    payload_bytes(payload),
                ),
            )

    def open(
        self,
        request_id: str,
        num_tokens: int | Mapping[str, int] | None = None,
        *,
        timeout: float = _DEFAULT_TIMEOUT_S,
        payload: bytes | Later | None = None,
    ) -> Outgoing:
        """Offers a request whose contents follow through `Outgoing.push`.

        Args:
            num_tokens: One figure, or one per group. None adopts the receivers' count.
            timeout: Seconds after which the transfer fails.
            payload: As in `send`, or `LATER` to give it to `Outgoing.finish`.
        """
        with self._unreported.lock:
            return self._track(
                Outgoing,
                self._handle.open(
                    text("request_id", request_id),
                    None if num_tokens is None else token_counts("num_tokens", num_tokens),
                    duration("timeout", timeout, positive=True),
                    None if payload is LATER else payload_bytes(payload),
                    payload is LATER,
                ),
            )


class _Receiving(_Node[_TransferT]):
    def receive(
        self,
        request_id: str,
        slots: Slots | dict[str, Slots],
        *,
        skip_tokens: int | Mapping[str, int] = 0,
        timeout: float = _DEFAULT_TIMEOUT_S,
        stream: Stream | None = None,
        sender: str | None = None,
        min_tokens: int | Mapping[str, int] | None = None,
    ) -> Incoming:
        """Reserves slots for a request.

        Args:
            slots: One per token of the whole prompt, negative where the token is not wanted. With
                groups, a dict.
            skip_tokens: Leading tokens that this side already holds. One figure, or one per group.
            timeout: Seconds after which the transfer fails.
            stream: The slots are written after the work now queued on it. By default, torch's
                current stream. A GPU cache that is not torch's needs one. Host memory must be
                ready.
            sender: The `instance` that will send it. Once the two have met, it then waits for no
                coordinator.
            min_tokens: The stream may end at this token or any later. One figure, or one per group.
        """
        with self._unreported.lock:
            return self._track(
                Incoming,
                self._handle.receive(
                    text("request_id", request_id),
                    slots,
                    token_counts("skip_tokens", skip_tokens),
                    duration("timeout", timeout, positive=True),
                    self._groups.stream_handle(stream),
                    _optional("sender", sender),
                    None if min_tokens is None else token_counts("min_tokens", min_tokens),
                ),
            )

    def fetch(
        self,
        request_id: str,
        slots: Slots | dict[str, Slots],
        *,
        skip_tokens: int | Mapping[str, int] = 0,
        timeout: float = _DEFAULT_TIMEOUT_S,
        stream: Stream | None = None,
    ) -> Incoming:
        """Receives a standing offer, or its first tokens. Arguments as for `receive`.

        It reads from any instance that publishes the id, and from another if that one goes. Each
        rank fetches for itself.
        """
        with self._unreported.lock:
            return self._track(
                Incoming,
                self._handle.fetch(
                    text("request_id", request_id),
                    slots,
                    token_counts("skip_tokens", skip_tokens),
                    duration("timeout", timeout, positive=True),
                    self._groups.stream_handle(stream),
                ),
            )


class Sender(_Sending[Outgoing]):
    """The sending side of one prefill rank. Calls return at once, from any thread."""


class Receiver(_Receiving[Incoming]):
    """The receiving side of one decode rank. Calls return at once, from any thread."""


class Node(_Sending[Outgoing | Incoming], _Receiving[Outgoing | Incoming]):
    """A sender and a receiver in one: one thread, set of staging, port, and link to each peer."""
