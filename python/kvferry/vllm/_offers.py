"""A worker's offers: pushes what a step has written, as early as that is known."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

import kvferry as kf
from kvferry.vllm._layout import Group
from kvferry.vllm._orders import Push

# A push costs the model's thread some tens of microseconds, so a short chunk's layers go together.
_LEAST_ROWS_OF_A_PUSH = 2048


@dataclasses.dataclass
class _Offer:
    transfer: kf.Outgoing
    pushed: dict[int, int]
    """Slots, by group."""
    refusal: Exception | None = None


@dataclasses.dataclass
class _Stretch:
    """Some slots of one group, which leave layer by layer."""

    offer: _Offer
    group: int
    first: int
    slots: Any
    layers_left: set[int]
    layers_ready: list[int] = dataclasses.field(default_factory=list)


class Offers:
    """Belongs to the thread that runs the model."""

    def __init__(
        self,
        sender: "kf.Sender | kf.Node",
        groups: Mapping[int, Group],
        timeout_s: float,
        payload_of: Callable[[Push], bytes],
    ) -> None:
        self._sender = sender
        self._groups = groups
        self._timeout_s = timeout_s
        self._payload_of = payload_of
        self._places = {
            name: (index, number)
            for index, group in groups.items()
            for name, number in group.lone_layers.items()
        }
        gpu = next((group.gpu for group in groups.values() if group.gpu is not None), None)
        self._idle_stream = None
        if gpu is not None:
            # Of another priority, so that torch's pool does not hand out one that vLLM uses.
            self._idle_stream = torch.cuda.Stream(gpu, priority=-1)  # type: ignore[no-untyped-call]
        self._pending: dict[str, _Offer] = {}
        self._stretches: list[_Stretch] = []
        self.never_opened: list[tuple[str, Exception]] = []

    def __bool__(self) -> bool:
        return bool(self._pending)

    def before_step(self, written: list[Push], writing: list[Push]) -> None:
        for push in written:
            # The model's stream may hold a later step already, which this need not wait for.
            for stretch in self._begin(push):
                self._send(stretch, list(stretch.layers_left), self._idle_stream)
            self._close(push)
        self._stretches = [stretch for push in writing for stretch in self._begin(push)]

    def publish(self, push: Push, seconds: float) -> None:
        slots = {
            str(index): group.slots(push.blocks[index], push.num_tokens, range(push.num_tokens))
            for index, group in self._groups.items()
        }
        try:
            transfer = self._sender.publish(
                push.transfer_id,
                slots,
                timeout=seconds,
                payload=self._payload_of(push),
                stream=self._idle_stream,
            )
            self._pending[push.transfer_id] = _Offer(transfer, {})
        except (ValueError, RuntimeError) as error:
            self.never_opened.append((push.transfer_id, error))

    def after_layer(self, name: str) -> None:
        if not self._stretches or (place := self._places.get(name)) is None:
            return
        group, number = place
        for stretch in self._stretches:
            if stretch.group == group and number in stretch.layers_left:
                stretch.layers_left.remove(number)
                stretch.layers_ready.append(number)
                rows = len(stretch.slots) * len(stretch.layers_ready)
                if rows >= _LEAST_ROWS_OF_A_PUSH or not stretch.layers_left:
                    self._send(stretch, stretch.layers_ready)
                    stretch.layers_ready = []

    def after_step(self, writing: list[Push]) -> None:
        """A whole CUDA graph tells of no layer, so all of them may be left."""
        for stretch in self._stretches:
            self._send(stretch, [*stretch.layers_ready, *stretch.layers_left])
        self._stretches = []
        for push in writing:
            self._close(push)

    def forget(self, transfer_id: str) -> Exception | None:
        """Call it when the transfer has ended. Gives the cause, if this side gave up."""
        return self._pending.pop(transfer_id).refusal

    def _begin(self, push: Push) -> Iterator[_Stretch]:
        if push.opens:
            self._open(push)
        if (offer := self._pending.get(push.transfer_id)) is None:
            return
        for index, group in self._groups.items():
            first, stop = offer.pushed[index], group.settled(push.computed, push.closes)
            if stop > first:
                offer.pushed[index] = stop
                slots = group.slots(push.blocks[index], push.computed, range(push.computed))
                yield _Stretch(offer, index, first, slots[first:stop], set(group.layer_numbers))

    def _open(self, push: Push) -> None:
        counts = {str(i): g.settled(push.num_tokens, True) for i, g in self._groups.items()}
        try:
            transfer = self._sender.open(
                push.transfer_id, counts, timeout=self._timeout_s, payload=kf.LATER
            )
            self._pending[push.transfer_id] = _Offer(transfer, dict.fromkeys(self._groups, 0))
        except (ValueError, RuntimeError) as error:
            self._sender.cancel(push.transfer_id)
            self.never_opened.append((push.transfer_id, error))

    def _send(self, stretch: _Stretch, layers: list[int], stream: Any = None) -> None:
        if layers:
            try:
                stretch.offer.transfer.push(
                    stretch.slots, stretch.first, layers, group=str(stretch.group), stream=stream
                )
            except (ValueError, RuntimeError) as error:
                _give_up(stretch.offer, error)

    def _close(self, push: Push) -> None:
        if push.closes and (offer := self._pending.get(push.transfer_id)):
            try:
                offer.transfer.finish(self._payload_of(push))
            except (ValueError, RuntimeError) as error:
                _give_up(offer, error)


def _give_up(offer: _Offer, error: Exception) -> None:
    offer.refusal = offer.refusal or error
    offer.transfer.cancel()
