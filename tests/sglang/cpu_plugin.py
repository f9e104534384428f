"""A plugin that gives a server without a GPU what SGLang has only in its compiled kernels."""

import functools
import itertools

import torch
from torch.nn import functional


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    if not torch.cuda.is_available():
        target = "sglang.srt.model_executor.model_runner.ModelRunner.load_model"
        HookRegistry.register(target, lambda *_, **__: _install(), HookType.BEFORE)


@functools.cache
def _install():
    from sglang.srt.layers.rotary_embedding import base as rotary

    # Or it would import a kernel of vLLM's, which it then does not call.
    rotary._is_cpu = True
    _complete_torch_native()
    _let_cpu_ranks_exchange_tokens()
    _run_mamba_token_by_token()


def _complete_torch_native():
    """It cannot pad a batch or expand latents, and reads a window by the full pool's slots."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend as Backend
    from sglang.srt.models.deepseek_common import attention_backend_handler as mla

    def through_the_mapping(attend):
        def attended(backend, query, output, keys, values, slots, *others, **keywords):
            if keywords.get("sliding_window_size") is not None:
                slots = backend.token_to_kv_pool.full_to_swa_index_mapping[slots.long()]
            return attend(backend, query, output, keys, values, slots, *others, **keywords)

        return attended

    mla.AttentionBackendRegistry.register("torch_native", lambda *_: mla.AttnForwardMethod.MLA)
    Backend.get_cuda_graph_seq_len_fill_value = lambda _backend: 1
    Backend._run_sdpa_forward_extend = through_the_mapping(Backend._run_sdpa_forward_extend)
    Backend._run_sdpa_forward_decode = through_the_mapping(Backend._run_sdpa_forward_decode)


def _let_cpu_ranks_exchange_tokens():
    """SGLang registers the operators of data-parallel attention only for a GPU."""
    from sglang.srt.distributed.parallel_state import GroupCoordinator as Group
    from sglang.srt.layers import dp_attention

    modes = dp_attention.DpPaddingMode
    modes.get_dp_padding_mode = lambda *_, **__: modes.SUM_LEN
    dp_attention.memcpy_func = dp_attention.memcpy_cpu
    Group.all_gather_into_tensor = Group._all_gather_into_tensor
    Group.all_to_all_single = Group._all_to_all_single


def _run_mamba_token_by_token():
    from sglang.srt.layers.attention.mamba import mamba

    mamba.causal_conv1d_fn = mamba.causal_conv1d_fn_triton = _convolve_prompts
    mamba.causal_conv1d_update = mamba.causal_conv1d_update_triton = _convolve_tokens
    mamba.mamba_chunk_scan_combined = _scan_prompts
    mamba.selective_state_update = _scan_tokens


def _convolve(inputs, history, weights, bias):
    """`inputs` is [channel, token], and `history` has the tokens before them."""
    both = torch.cat([history.to(inputs.dtype), inputs], 1)
    history.copy_(both[:, inputs.shape[1] :])
    return functional.silu(functional.conv1d(both, weights[:, None], bias, groups=len(weights)))


def _convolve_prompts(inputs, weights, bias, *, conv_states, has_initial_state, **batch):
    outputs, edges = [], itertools.pairwise(batch["query_start_loc"])
    for slot, goes_on, (start, stop) in zip(
        batch["cache_indices"], has_initial_state, edges, strict=False
    ):
        if not goes_on:
            conv_states[slot] = 0
        outputs.append(_convolve(inputs[:, start:stop], conv_states[slot], weights, bias))
    return torch.cat(outputs, 1)


def _convolve_tokens(inputs, histories, weights, bias, _activation, conv_state_indices):
    rows = zip(inputs, conv_state_indices, strict=True)
    return torch.stack([_convolve(r[:, None], histories[s], weights, bias)[:, 0] for r, s in rows])


def _advance(state, x, dt, a, b, c, d, dt_bias):
    """One token. `state` is [head, dim, size], and `b` and `c` are [group, size]."""
    step = functional.softplus(dt + dt_bias)[:, None, None]
    b, c = (part.repeat_interleave(len(state) // len(part), 0)[:, None] for part in (b, c))
    state.mul_(torch.exp(step * a[:, None, None])).addcmul_(step * x[:, :, None], b)
    return (state * c).sum(2) + d[:, None] * x


def _scan_prompts(x, dt, a, b, c, *, D, dt_bias, cu_seqlens, initial_states, out, **_others):
    states = initial_states
    if states is None:
        states = torch.zeros(len(cu_seqlens) - 1, *x.shape[2:], b.shape[-1])
    for state, (start, stop) in zip(states, itertools.pairwise(cu_seqlens), strict=True):
        for t in range(start, stop):
            out[0, t] = _advance(state, x[0, t], dt[0, t], a, b[0, t], c[0, t], D, dt_bias)
    return None, states, None


def _scan_tokens(states, x, dt, a, b, c, d, *, dt_bias, state_batch_indices, out, **_others):
    """A head's figures come once for each of its values."""
    a, d, dt_bias = a[:, 0, 0], d[:, 0], dt_bias[:, 0]
    for t, slot in enumerate(state_batch_indices):
        out[t] = _advance(states[slot], x[t], dt[t, :, 0], a, b[t], c[t], d, dt_bias)
