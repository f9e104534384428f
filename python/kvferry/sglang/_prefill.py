"""A prefill rank: offers each request, and pushes its chunks as SGLang hands them over."""

from collections.abc import Sequence
from typing import Any

from sglang.srt import runtime_context as context
from sglang.srt.disaggregation.base.conn import BaseKVSender, KVPoll, KVTransferMetric
from sglang.srt.disaggregation.utils import ABORT_REASON_DECODE, is_abort_failure_reason

import kvferry as kf
from kvferry._serving import handover
from kvferry.sglang import _requests
from kvferry.sglang._side import Handover, Side, describe
from kvferry.sglang._stages import Stages


class PrefillSide(Side):
    deferred_bootstrap = None

    def start(self, queue: Any) -> None:
        super().start(queue)
        self.node = kf.Sender(self.layout.caches, **self.node_options)
        self.stages = Stages(context.get_parallel().pp_group)
        self.waiting_stream = self.new_stream()


class Sender(Handover, BaseKVSender):
    """It pushes every token, and the engine leaves out those that the decode server has.

    So SGLang need not know of that prefix, which may end within one of this server's pages.
    """

    kv_mgr: PrefillSide
    _transfer: kf.Outgoing | None
    # The scheduler's. The next pages are ready only after it.
    _next_send_wait_event: Any = None

    def begin(self, req: Any) -> None:
        side = self.kv_mgr
        self._req = req
        self._reserved = self._finished = False
        # A decode server of vLLM's computes the last token itself.
        leaves_last = bool(_requests.router_params(req).get("leave_last_token"))
        self._num_tokens = len(req.origin_input_ids) - leaves_last
        try:
            self._id = side.ids.take(req)
        except ValueError as error:
            return self._fail(error)
        try:
            self._digest = _requests.prompt_digest(req, self._num_tokens)
            self._transfer = side.node.open(
                self._id.text,
                side.layout.counts(self._num_tokens),
                timeout=side.settings.bootstrap_timeout_s,
                payload=kf.LATER,
            )
        except (ValueError, RuntimeError) as error:
            side.node.cancel(self._id.text)
            self._fail(error)

    def init(self, num_kv_indices: int, aux_index: int | None = None) -> None:
        self._row = aux_index

    def send(
        self, kv_indices: Any, state_indices: Sequence[Any] | None = None, num_kv_tokens: int = 0
    ) -> None:
        """Only the last chunk has `state_indices`."""
        side, transfer = self.kv_mgr, self._transfer
        if transfer is None:  # which a later stage of a pipeline learns only afterwards
            return
        stream, event, self._next_send_wait_event = (
            side.idle_stream,
            self._next_send_wait_event,
            None,
        )
        if event is not None and stream is not None:
            stream = side.waiting_stream
            stream.wait_event(event)
        first = self._req.start_send_idx
        try:
            tokens = range(first, min(first + num_kv_tokens, self._num_tokens))
            stretches = side.layout.chunk(kv_indices, tokens)
            if state_indices is not None:
                stretches += side.layout.ending(state_indices, len(self._req.origin_input_ids))
            for group, first_token, slots in stretches:
                transfer.push(slots, first_token, group=group, stream=stream)
            if state_indices is not None:
                assert self._row is not None
                first_token_row = side.first_tokens.take(self._row)
                transfer.finish(handover.payload([self._digest], first_token=first_token_row))
                self._finished = True
                side.stages.follow(transfer)
        except (ValueError, RuntimeError) as error:
            self._fail(error)

    def poll(self) -> int:
        transfer = self._transfer
        state = kf.State.FAILED if transfer is None else transfer.state
        if transfer is not None and (error := transfer.error):
            cancelled = error.code is kf.ErrorCode.CANCELLED
            self._fail(ABORT_REASON_DECODE if cancelled else describe(error))
        if self._failure is not None or transfer is None:
            return int(KVPoll.Failed)
        if self._finished:
            return int(KVPoll.Success if state is kf.State.DONE else KVPoll.Transferring)
        if not self._reserved:
            # A replica that nobody reads from is done before its prefill has begun.
            if state is kf.State.PENDING and transfer.skip_tokens is None:
                return int(KVPoll.Bootstrapping)
            self._reserved = True
            self.kv_mgr.node.extend(transfer.request_id, self.kv_mgr.settings.waiting_timeout_s)
        return int(KVPoll.WaitingForInput)

    def poll_pp_consensus(self) -> int:
        """The stages of a decode server reserve together, and a failure reaches all ranks."""
        return self.poll()

    def poll_pp_release(self) -> int:
        if (own := self.poll()) != KVPoll.Success:
            return own
        assert self._transfer is not None
        later = self.kv_mgr.stages.state_of_later(self._transfer)
        if later is kf.State.FAILED:
            self._fail("it has failed on a later stage of the pipeline")
            return int(KVPoll.Failed)
        return int(KVPoll.Success if later is kf.State.DONE else KVPoll.Transferring)

    def failed_by_requested_abort(self) -> bool:
        return bool(is_abort_failure_reason(self._failure))

    def get_transfer_metric(self) -> KVTransferMetric:
        assert self._transfer is not None
        return KVTransferMetric(transfer_total_bytes=self._transfer.report.payload_bytes)

    def clear(self) -> None:
        super().clear()
        if self._transfer is not None:
            self.kv_mgr.stages.forget(self._transfer)

    def failure_exception(self) -> Any:
        """After this, the scheduler does not call `clear`."""
        self.clear()
        super().failure_exception()

    def _fail(self, cause: object) -> None:
        if self._failure is None and self._transfer is not None:
            self.kv_mgr.stages.follow(self._transfer)
        super()._fail(cause)
