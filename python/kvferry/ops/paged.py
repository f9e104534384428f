"""The block operators of vLLM-style PyTorch code."""

from collections.abc import Sequence

from torch import Tensor

from kvferry.ops._library import BlockMapping, as_mapping, as_scale, operator, widened

__all__ = [
    "copy_blocks",
    "copy_blocks_pytorch",
    "reshape_and_cache",
    "reshape_and_cache_fp8",
    "reshape_and_cache_pytorch",
    "swap_blocks",
    "swap_blocks_pytorch",
]

_reshape_and_cache = operator("reshape_and_cache")
_reshape_and_cache_fp8 = operator("reshape_and_cache_fp8")
_copy_blocks = operator("copy_blocks")
_swap_blocks = operator("swap_blocks")


def reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor,
    kv_cache_dtype: str = "auto", k_scale: float = 1.0, v_scale: float = 1.0,
) -> None:  # fmt: skip
    """Stores [tokens, heads, head_size], times a scale, in [blocks, heads, block_size, head_size].

    The product is rounded to the input's dtype and then converted to the cache's, and
    `kv_cache_dtype` is ignored. A negative slot leaves its token out. Of two tokens with one slot,
    the later wins.
    """
    _reshape_and_cache(key, value, key_cache, value_cache, widened(slot_mapping), k_scale, v_scale)


def reshape_and_cache_fp8(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor,
    kv_cache_dtype: str = "fp8", k_scale: Tensor | float = 1.0, v_scale: Tensor | float = 1.0,
) -> None:  # fmt: skip
    """As `reshape_and_cache`, with vLLM's convention: it stores `fp8(x / scale)`, saturated.

    Of two tokens with one slot, a GPU may keep bytes of either.

    Args:
        key_cache, value_cache: uint8 or FP8. If K has five dimensions, it is
            [blocks, heads, head_size / x, block_size, x] and V has `block_size` last.
        kv_cache_dtype: "fp8_e4m3", "fp8_e5m2", or "fp8" for the caches' own type or else e4m3.
            "auto" stores the input as it is.
        k_scale, v_scale: Numbers, or tensors of one float32. One on the GPU is read by the kernel.
    """
    _reshape_and_cache_fp8(
        key, value, key_cache, value_cache, widened(slot_mapping),
        kv_cache_dtype, as_scale(k_scale, "k_scale"), as_scale(v_scale, "v_scale"),
    )  # fmt: skip


def copy_blocks(
    key_caches: Sequence[Tensor], value_caches: Sequence[Tensor], block_mapping: BlockMapping
) -> None:
    """Copies (source, destination) pairs of blocks within each tensor, one pair after the other.

    Negative numbers count from the end.
    """
    _copy_blocks(key_caches, value_caches, as_mapping(block_mapping))


def swap_blocks(src: Tensor, dst: Tensor, block_mapping: BlockMapping) -> None:
    """Sets `dst[d] = src[s]` for each pair (s, d) in order, between any memories and dtypes.

    Negative numbers count from the end. A copy between the host and a GPU is waited for.
    """
    _swap_blocks(src, dst, as_mapping(block_mapping))


reshape_and_cache_pytorch = reshape_and_cache
copy_blocks_pytorch = copy_blocks
swap_blocks_pytorch = swap_blocks
