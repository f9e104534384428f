"""A decode rank: reserves each request's pages, and checks what comes for them."""

import time
import types
from collections.abc import Sequence
from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVReceiver, KVPoll

import kvferry as kf
from kvferry._serving import handover, watch
from kvferry.sglang import _requests
from kvferry.sglang._links import Link, Links
from kvferry.sglang._side import Handover, Side, describe


class _OneReplica:
    """The scheduler asks which data-parallel rank has a request. The coordinator finds that out."""

    def get(self, _bootstrap_addr: str) -> object:
        return types.SimpleNamespace(dp_size=1)


class DecodeSide(Side):
    prefill_info_table = _OneReplica()

    def start(self, queue: Any) -> None:
        super().start(queue)
        self.links = Links(self.layout.caches, self.node_options)


class Receiver(Handover, BaseKVReceiver):
    kv_mgr: DecodeSide
    _id: _requests.TransferId
    _transfer: kf.Incoming | None
    _link: Link | None = None

    def begin(self, req: Any, is_rebootstrap: bool) -> None:
        side = self.kv_mgr
        self._req = req
        self._params = _requests.router_params(req)
        self._arrived = False
        if is_rebootstrap:
            return self._fail("kvferry does not have a retracted request prefilled again")
        # `kvferry proxy` knows no bootstrap port.
        is_routed = handover.routed_id(self._params) is not None
        own = None if side.settings.names_coordinator or is_routed else self.bootstrap_addr
        self._coordinator = own or side.node_options["coordinator"]
        try:
            self._id = side.ids.take(req, own or "")
            self._link = side.links.to(own, self)
            self._expected = handover.payload([_requests.prompt_digest(req, self._num_tokens)])
        except ValueError as error:
            return self._fail(error)
        if self._params.get("release"):
            self._fail("the request only releases an offer")
        elif is_routed:
            # The offer of a vLLM server would not wait for as long as this may be queued.
            seconds = side.settings.bootstrap_timeout_s
            self._link.once_up(lambda node: node.extend(self._id.text, seconds))

    def init(self, prefill_dp_rank: int) -> None:
        """The coordinator finds the ranks to read from."""

    def send_metadata(
        self,
        kv_indices: Any,
        aux_index: int,
        state_indices: Sequence[Any] | None = None,
        decode_prefix_len: int | None = None,
    ) -> None:
        if self._failure is not None:
            return
        side = self.kv_mgr
        assert self._link is not None
        self._row = aux_index
        self._reserved_at = time.monotonic()
        try:
            slots, skips = side.layout.reservation(
                kv_indices, state_indices or (), self._num_tokens
            )
            self._transfer = self._link.node.result().receive(
                self._id.text,
                slots,
                skip_tokens=skips,
                timeout=side.settings.waiting_timeout_s,
                stream=side.idle_stream,
            )
        except (ValueError, RuntimeError) as error:
            self._fail(error)

    def poll(self) -> int:
        if self._failure is None and not self._arrived:
            try:
                self._look()
            except (ValueError, TypeError, RuntimeError, OSError) as error:
                self._fail(describe(error) if isinstance(error, kf.TransferError) else error)
        if self._failure is not None:
            return int(KVPoll.Failed)
        if self._transfer is not None:
            return int(KVPoll.Success if self._arrived else KVPoll.Transferring)
        assert self._link is not None
        return int(KVPoll.WaitingForInput if self._is_linked else KVPoll.Bootstrapping)

    @property
    def _num_tokens(self) -> int:
        return len(self._req.origin_input_ids)

    def _look(self) -> None:
        """Raises the cause if the hand-over has failed."""
        side, link, transfer = self.kv_mgr, self._link, self._transfer
        assert link is not None
        if transfer is None:
            self._is_linked = link.node.done() and bool(link.node.result())
        elif transfer.state is kf.State.PENDING:
            is_prefills_own = not side.settings.names_coordinator
            if is_prefills_own and link.has_lost_coordinator(self._reserved_at):
                raise RuntimeError(watch.cause(self._coordinator))
        else:
            transfer.wait()
            if not handover.agree(self._expected, transfer.payload):
                raise ValueError("the prefill server was given another prompt or other media")
            first_token = handover.first_token_in(transfer.payload or b"")
            if first_token is None:
                raise ValueError("the prefill server gave no first token")
            side.first_tokens.put(self._row, first_token, self._req, self._params.get("logprobs"))
            self._arrived = True

    def _stop(self) -> None:
        super()._stop()
        if self._link is not None and self in self._link.users:
            if self._transfer is None:
                self._link.once_up(lambda node: node.cancel(self._id.text))
            self._link.users.remove(self)
