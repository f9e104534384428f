"""A plugin that looks into a server's cache, or spoils it, if a request asks for that."""

import functools
import hashlib
import logging

import torch

_log = logging.getLogger("probe")


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    before_the_back_end_starts = "sglang.srt.disaggregation.utils.setup_state_kv_args"
    HookRegistry.register(
        before_the_back_end_starts, lambda *_, **__: _follow_the_back_end(), HookType.BEFORE
    )


@functools.cache
def _follow_the_back_end():
    from kvferry.sglang._decode import Receiver
    from kvferry.sglang._prefill import Sender
    from kvferry.sglang._side import Side

    start, send, reserve, poll = Side.start, Sender.send, Receiver.send_metadata, Receiver.poll

    def sent(sender, pages, state_indices=None, **keywords):
        if _wish(sender) == "sent" and state_indices is not None:
            _zero(_rows(sender, "full", -10))
        if _wish(sender) == "digests" and state_indices is not None:
            _log_digests(sender)
        send(sender, pages, state_indices, **keywords)

    def started(side, queue):
        start(side, queue)
        side.queue = queue

    def reserved(receiver, *arguments, **keywords):
        if _wish(receiver) == "watch":
            _zero(_rows(receiver, "full", 0) + _rows(receiver, "full", -1))
        reserve(receiver, *arguments, **keywords)

    def polled(receiver):
        had_arrived, state = receiver._arrived, poll(receiver)
        wish = _wish(receiver)
        if wish == "watch" and receiver._transfer is not None:
            if [bool(_rows(receiver, "full", t)[0].any()) for t in (0, -1)] == [True, False]:
                _log.warning("%s has its first token and not its last", receiver._req.rid)
                del receiver._req.sampling_params.custom_params["probe"]
        elif wish and receiver._arrived and not had_arrived:
            _log_digests(receiver) if wish == "digests" else _zero(_rows(receiver, wish, -10))
        return state

    Side.start, Sender.send = started, sent
    Receiver.send_metadata, Receiver.poll = reserved, polled


def _wish(handover):
    return (handover._req.sampling_params.custom_params or {}).get("probe")


def _zero(rows):
    for row in rows:
        row.zero_()
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _log_digests(handover):
    queue, length = handover.kv_mgr.queue, len(handover._req.origin_input_ids)
    kinds = {"full": range(length)}
    if hasattr(queue.token_to_kv_pool, "swa_kv_pool"):
        kinds["window"] = range(length - queue.scheduler.sliding_window_size, length)
    if hasattr(queue.token_to_kv_pool, "mamba_pool"):
        kinds["state"] = [0]
    if queue.draft_token_to_kv_pool is not None:
        kinds["draft"] = range(length)
    for kind, tokens in kinds.items():
        rows = [row.flatten().view(torch.uint8) for t in tokens for row in _rows(handover, kind, t)]
        data = torch.cat(rows).cpu().numpy()
        _log.warning("digest of %s: %s", kind, data.any() and hashlib.sha256(data).hexdigest())


def _rows(handover, kind, token):
    """Of one token of the prompt, or the request's recurrent state, in every layer."""
    queue, req = handover.kv_mgr.queue, handover._req
    requests, pool = queue.scheduler.req_to_token_pool, queue.token_to_kv_pool
    if kind == "state":
        slot = int(requests.req_index_to_mamba_index_mapping[req.kv.req_pool_idx])
        cache = requests.mamba_pool.mamba_cache
        return [states[:, slot] for states in (cache.temporal, *cache.conv)]
    slot = int(requests.req_to_token[req.kv.req_pool_idx, : len(req.origin_input_ids)][token])
    if kind == "window":
        pool, slot = pool.swa_kv_pool, int(pool.full_to_swa_index_mapping[slot])
    elif kind == "draft":
        pool = queue.draft_token_to_kv_pool
    pool = getattr(pool, "full_kv_pool", pool)
    buffers = pool.kv_buffer if hasattr(pool, "kv_lora_rank") else [*pool.k_buffer, *pool.v_buffer]
    return [buffer[slot] for buffer in buffers]
