"""A worker's offers: pushes what a step has written, as early as that is known."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

import kvferry as kf
from kvferry.vllm import _ticket
from kvferry.vllm._layout import Group
from kvferry.vllm._orders import Push

# A push costs the model's thread some tens of microseconds, so a short chunk's layers go together.
_LEAST_ROWS_OF_A_PUSH = 2048
# A receiver that reads the pool itself is several times as fast as prefill, so it keeps up if each
# push leaves a quarter of the layers. If it shares the GPU, every push interrupts the model.
_DIRECT_PATH, _DIRECT_READY_TO_LEFT = "mapped/gpu", 3
# Its hold ends it long before.
_STANDING_S = 86400.0


@dataclasses.dataclass
class _Offer:
    """Its blocks are in use until all of its transfers have ended."""

    transfer_id: str
    pushed: dict[int, int]
    """Slots, by group."""
    hand_over: kf.Outgoing | None = None
    hold: kf.Outgoing | None = None
    standing: kf.Outgoing | None = None
    transfers_left: int = 0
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
        # By the id of the offer, and of each of its transfers.
        self._pending: dict[str, _Offer] = {}
        self._owners: dict[str, _Offer] = {}
        self._stretches: list[_Stretch] = []
        self._ready_to_left = 0
        self.refused: list[tuple[str, Exception]] = []
        """Transfers that never began."""
        self.ended: list[str] = []
        """Offers whose blocks are free."""

    def __bool__(self) -> bool:
        return bool(self._pending)

    def before_step(self, written: list[Push], writing: list[Push]) -> None:
        for push in written:
            # The model's stream may hold a later step already, which this need not wait for.
            for stretch in self._begin(push):
                self._send(stretch, list(stretch.layers_left), self._idle_stream)
            self._close(push, self._idle_stream)
        self._stretches = [stretch for push in writing for stretch in self._begin(push)]

    def publish(self, push: Push, seconds: float) -> None:
        offer = self._pending[push.transfer_id] = _Offer(push.transfer_id, {})
        self._publish(offer, push.transfer_id, push, seconds, self._idle_stream)
        self._end_if_unused(offer)

    def after_layer(self, name: str) -> None:
        if not self._stretches or (place := self._places.get(name)) is None:
            return
        group, number = place
        for stretch in self._stretches:
            if stretch.group == group and number in stretch.layers_left:
                stretch.layers_left.remove(number)
                stretch.layers_ready.append(number)
                ready, left = len(stretch.layers_ready), len(stretch.layers_left)
                enough = len(stretch.slots) * ready >= _LEAST_ROWS_OF_A_PUSH
                if not left or (enough and ready >= self._ready_to_left * left):
                    self._send(stretch, stretch.layers_ready)
                    stretch.layers_ready = []

    def after_step(self, writing: list[Push]) -> None:
        """A whole CUDA graph tells of no layer, so all of them may be left."""
        for stretch in self._stretches:
            self._send(stretch, [*stretch.layers_ready, *stretch.layers_left])
        self._stretches = []
        for push in writing:
            self._close(push)

    def on_ended(self, transfer: kf.Outgoing) -> tuple[bool, Exception | None]:
        """Gives whether it was a hand-over, and the cause if this side gave that up."""
        offer = self._owners.pop(transfer.request_id)
        offer.transfers_left -= 1
        self._end_if_unused(offer)
        if transfer is offer.hold:
            offer.hold = None
            if offer.standing is not None:
                offer.standing.cancel()
            if offer.hand_over is not None and transfer.state is kf.State.CANCELLED:
                offer.hand_over.cancel()
        if transfer is not offer.hand_over:
            return False, None
        offer.hand_over = None
        if path := transfer.report.path:
            self._ready_to_left = _DIRECT_READY_TO_LEFT if path == _DIRECT_PATH else 0
        return True, offer.refusal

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
        offer = _Offer(push.transfer_id, dict.fromkeys(self._groups, 0))
        self._pending[push.transfer_id] = offer
        counts = {str(i): g.settled(push.num_tokens, True) for i, g in self._groups.items()}

        def stream(transfer_id: str) -> kf.Outgoing | None:
            try:
                transfer = self._sender.open(
                    transfer_id, counts, timeout=self._timeout_s, payload=kf.LATER
                )
            except (ValueError, RuntimeError) as error:
                self._sender.cancel(transfer_id)
                self.refused.append((transfer_id, error))
                return None
            return self._adopt(offer, transfer)

        offer.hand_over = stream(push.transfer_id)
        if push.stands and offer.hand_over is not None:
            offer.hold = stream(_ticket.hold_id(push.transfer_id))
        self._end_if_unused(offer)

    def _send(self, stretch: _Stretch, layers: list[int], stream: Any = None) -> None:
        if layers and (transfer := stretch.offer.hand_over) is not None:
            try:
                transfer.push(
                    stretch.slots, stretch.first, layers, group=str(stretch.group), stream=stream
                )
            except (ValueError, RuntimeError) as error:
                _give_up(stretch.offer, error)

    def _close(self, push: Push, stream: Any = None) -> None:
        if not push.closes or (offer := self._pending.get(push.transfer_id)) is None:
            return
        if offer.hand_over is not None:
            try:
                offer.hand_over.finish(self._payload_of(push))
            except (ValueError, RuntimeError) as error:
                _give_up(offer, error)
        if offer.hold is not None:
            self._publish(offer, _ticket.standing_id(push.transfer_id), push, _STANDING_S, stream)

    def _publish(self, offer: _Offer, name: str, push: Push, seconds: float, stream: Any) -> None:
        slots = {
            str(index): group.slots(push.blocks[index], push.num_tokens, range(push.num_tokens))
            for index, group in self._groups.items()
        }
        try:
            transfer = self._sender.publish(
                name, slots, timeout=seconds, payload=self._payload_of(push), stream=stream
            )
            offer.standing = self._adopt(offer, transfer)
        except (ValueError, RuntimeError) as error:
            self.refused.append((name, error))
            if offer.hold is not None:
                offer.hold.cancel()

    def _adopt(self, offer: _Offer, transfer: kf.Outgoing) -> kf.Outgoing:
        self._owners[transfer.request_id] = offer
        offer.transfers_left += 1
        return transfer

    def _end_if_unused(self, offer: _Offer) -> None:
        if not offer.transfers_left:
            del self._pending[offer.transfer_id]
            self.ended.append(offer.transfer_id)


def _give_up(offer: _Offer, error: Exception) -> None:
    offer.refusal = offer.refusal or error
    for transfer in (offer.hand_over, offer.hold):
        if transfer is not None:
            transfer.cancel()
