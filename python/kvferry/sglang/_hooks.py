"""Where the back end meets SGLang's scheduler.

SGLang's interface gives a back end addresses and a room number. This one also needs the pools'
tensors, the model and the request, so it follows a few of the scheduler's methods.
"""

import functools
from collections.abc import Callable
from typing import Any

import sglang
from sglang.srt.disaggregation.base.conn import BaseKVBootstrapServer, KVArgs
from sglang.srt.disaggregation.decode import DecodePreallocQueue
from sglang.srt.disaggregation.prefill import (
    PrefillBootstrapQueue,
    SchedulerDisaggregationPrefillMixin,
)
from sglang.srt.disaggregation.utils import KVClassType
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.utils.network import NetworkAddress

from kvferry._serving import tag
from kvferry.sglang import _settings
from kvferry.sglang._decode import DecodeSide, Receiver
from kvferry.sglang._prefill import PrefillSide, Sender


class BootstrapServer(BaseKVBootstrapServer):
    """The coordinator, in a prefill server's main process."""

    def __init__(self, host: str, port: int) -> None:
        settings = _settings.read()
        if settings.options.hosts_coordinator:
            own = NetworkAddress(host, port).to_host_port_str()
            address = None if settings.names_coordinator else own
            self._coordinator = settings.options.start_coordinator(address)


def _new_side(args: KVArgs, mode: Any, *_others: Any) -> PrefillSide | DecodeSide:
    return PrefillSide(args) if mode.value == "prefill" else DecodeSide(args)


CLASSES = {
    KVClassType.KVARGS: KVArgs,
    KVClassType.MANAGER: _new_side,
    KVClassType.SENDER: Sender,
    KVClassType.RECEIVER: Receiver,
    KVClassType.BOOTSTRAP_SERVER: BootstrapServer,
}


@functools.cache
def install() -> None:
    """Not through SGLang's registry, which takes no more hooks for a method that has some."""
    for queue in (PrefillBootstrapQueue, DecodePreallocQueue):
        _follow(queue, "_init_kv_manager", _start)
    _follow(PrefillBootstrapQueue, "create_sender", _begin_sending)
    _follow(DecodePreallocQueue, "_create_receiver_and_enqueue", _begin_receiving)
    _follow(SchedulerDisaggregationPrefillMixin, "process_disagg_prefill_transfer_queue", _tick)
    _follow(SchedulerWeightUpdaterManager, "_weight_update_error", _refuse_new_weights)


def _follow(owner: type, name: str, hook: Callable[..., Any]) -> None:
    """The hook gets the method's result and then its arguments, and may give another result."""
    method = getattr(owner, name, None)
    if method is None:
        raise RuntimeError(
            f"kvferry supports SGLang 1.0.1; {sglang.__version__} has no {owner.__name__}.{name}"
        )

    @functools.wraps(method)
    def followed(*arguments: Any, **keywords: Any) -> Any:
        result = method(*arguments, **keywords)
        other = hook(result, *arguments, **keywords)
        return result if other is None else other

    setattr(owner, name, followed)


def _start(side: object, queue: Any) -> None:
    if isinstance(side, PrefillSide | DecodeSide):
        side.start(queue)


def _begin_sending(_result: None, _queue: Any, req: Any, *_others: Any, **_keywords: Any) -> None:
    # Warm-ups and health checks get SGLang's fake.
    if isinstance(req.disagg_kv_sender, Sender):
        req.disagg_kv_sender.begin(req)


def _begin_receiving(entry: Any, *_others: Any, **_keywords: Any) -> None:
    if isinstance(entry.kv_receiver, Receiver):
        entry.kv_receiver.begin(entry.req, entry.is_rebootstrap)


def _tick(_result: Any, scheduler: Any) -> None:
    if isinstance(side := scheduler.disagg_prefill_bootstrap_queue.kv_manager, PrefillSide):
        side.stages.report_ends()


def _refuse_new_weights(error: str | None, *_others: Any, **_keywords: Any) -> str | None:
    if error is None and _settings.is_chosen() and _settings.read().options.model_name is None:
        return (
            f"kvferry could not tell which weights an update brings; {tag.advice(_settings.SOURCE)}"
        )
    return None
