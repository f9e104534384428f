"""What a prefill and a decode rank have in common: the start, and how a hand-over ends."""

import logging
import secrets
import socket
from typing import Any, NoReturn

import torch
from sglang.srt import runtime_context as context
from sglang.srt.disaggregation.base.conn import BaseKVManager, KVArgs
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.disaggregation.utils import ABORT_REASON_REQUEST
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of

import kvferry as kf
from kvferry._serving import logs, ranks
from kvferry.sglang import _identity, _settings
from kvferry.sglang._first_token import FirstTokens
from kvferry.sglang._layout import Layout, Pools
from kvferry.sglang._model import Model
from kvferry.sglang._requests import TransferId, TransferIds

_log = logging.getLogger("sglang.kvferry")


class Side(BaseKVManager):
    """SGLang's "manager". Belongs to the scheduler's thread; the bytes move on kvferry's own."""

    def __init__(self, args: KVArgs) -> None:
        self.kv_args = args

    def register_to_bootstrap(self) -> None:
        """A node joins its coordinator by itself."""

    def start(self, queue: Any) -> None:
        """Takes the scheduler's queue that has made this. All ranks must call it."""
        _settings.check_supported()
        logs.quieten(_log)
        self.settings = _settings.read()
        scheduler, parallel = queue.scheduler, context.get_parallel()
        runner, draft = scheduler.tp_worker.model_runner, None
        if queue.draft_token_to_kv_pool is not None:
            draft = scheduler.draft_worker._draft_model_runners()[0]

        storage = kv_storage_of(scheduler.req_to_token_pool, scheduler.token_to_kv_pool_allocator)
        pools = Pools(
            queue.token_to_kv_pool,
            Model.of(runner),
            queue.draft_token_to_kv_pool,
            draft and Model.of(draft),
            getattr(scheduler.req_to_token_pool, "mamba_pool", None),
            max(storage.retained_window_lengths().values(), default=0),
        )
        self.layout = Layout(pools, self.kv_args, parallel.attn_tp_rank, parallel.attn_tp_size)
        self.first_tokens = FirstTokens(queue.metadata_buffers)
        self.ids = TransferIds()
        # SGLang calls when the pages are ready, while its own streams may hold later steps.
        self.idle_stream = self.new_stream()

        model = _identity.model_tag(runner, draft, self.settings.options.model_name)
        name = f"{socket.gethostname()}:{context.get_serving().port}-{secrets.token_hex(4)}"
        instance = ranks.gather(name, parallel.attn_tp_group, parallel.pp_group)[0]
        stage = (parallel.dp_rank or 0) * parallel.pp_size + parallel.pp_rank
        options = self.settings.options.of_node(
            stage * parallel.attn_tp_size + parallel.attn_tp_rank
        )
        self.node_options: dict[str, Any] = options | {"model": model, "instance": instance}
        _log.info("kvferry's model tag is %r", model)

    def new_stream(self) -> Any:
        """Of another priority, so that torch's pool does not hand out one that runs the model."""
        if self.layout.device.type != "cuda":
            return None
        return torch.cuda.Stream(self.layout.device, priority=-1)  # type: ignore[no-untyped-call]


class Handover:
    """One rank's part in one request.

    When any rank fails, the scheduler frees the pages on all. So each call that it makes on the way
    there returns only when this rank's slots are free.
    """

    _id: TransferId | None = None
    _transfer: kf.Incoming | kf.Outgoing | None = None
    _failure: str | None = None

    def __init__(self, mgr: Any, bootstrap_addr: str, bootstrap_room: int, **_others: Any) -> None:
        self.kv_mgr = mgr
        self.bootstrap_addr = bootstrap_addr
        self.bootstrap_room = bootstrap_room

    def abort(self) -> None:
        self._fail(ABORT_REASON_REQUEST)
        self._release_id(failed=True)

    def clear(self) -> None:
        self._stop()
        self._release_id(failed=False)

    def failure_exception(self) -> NoReturn:
        self._stop()
        self._release_id(failed=True)
        raise KVTransferError(
            self.bootstrap_room,
            self._failure or "it has failed on another rank",
            is_from_another_rank=self._failure is None,
        )

    def _fail(self, cause: object) -> None:
        self._failure = self._failure or str(cause)
        self._stop()

    def _release_id(self, failed: bool) -> None:
        """Not in `_fail`, which each rank reaches at a time of its own."""
        if self._id is not None:
            self.kv_mgr.ids.release(self._id, failed)

    def _stop(self) -> None:
        if self._transfer is not None and self._transfer.state is kf.State.PENDING:
            self._transfer.cancel(wait=True)


def describe(error: kf.TransferError) -> str:
    if error.code is kf.ErrorCode.TIMEOUT:
        return f"{error} (both servers need the same bootstrap_room, prompt and coordinator)"
    if error.code is kf.ErrorCode.DUPLICATE:
        return f"{error} (give this prompt another bootstrap_room)"
    return str(error)
