"""Left to PyTorch: whatever only moves values, and single operations that IEEE 754 fixes."""

from typing import Any

import torch

from mesh.views.pytorch.exact.errors import not_covered
from mesh.views.pytorch.exact.layouts import laid_out, layout_of
from mesh.views.pytorch.exact.table import IEEE, Integers, Way, covers, require

_MOVES = """
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided zeros zeros_like new_zeros
    ones ones_like new_ones full full_like new_full scalar_tensor eye fill zero lift_fresh_copy
    _efficientzerotensor tril_indices triu_indices clone resize resize_as set _unsafe_view _pin_memory
    is_pinned record_stream _local_scalar_dense is_same_size is_set_to _has_same_storage_numel _assert_async
    _assert_tensor_metadata cat stack block_diag repeat flip roll rot90 tril triu diag_embed unsafe_split
    unsafe_split_with_sizes constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d pixel_shuffle pixel_unshuffle
    im2col where masked_fill masked_select masked_scatter masked_scatter_backward index index_select
    index_fill gather take embedding nonzero select_backward slice_backward diagonal_backward select_scatter
    slice_scatter diagonal_scatter _pack_padded_sequence isnan isinf isposinf isneginf signbit all any
    count_nonzero equal logical_and logical_or logical_xor logical_not eq ne lt le gt ge argmax argmin
    searchsorted bucketize isin
    _is_all_true _is_any_true
"""
_ROUNDED_ONCE = "mul neg abs sign sgn copysign floor ceil trunc frac nan_to_num heaviside"
_OF_INTEGERS = """
    bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift __lshift__
    __rshift__ __ilshift__ __irshift__ gcd lcm repeat_interleave bincount _unique _unique2
    unique_dim unique_consecutive cummax cummin
"""
# The largest float32 that int64 holds.
_MOST = 2.0**63 - 2.0**39


def _native(*_args: Any, **_kwargs: Any) -> Any:
    return NotImplemented


covers(_MOVES, Way.NATIVE, Integers.NATIVE, None)(_native)
covers(_ROUNDED_ONCE, Way.NATIVE, Integers.NATIVE, IEEE)(_native)
covers(_OF_INTEGERS, Way.NATIVE, Integers.NATIVE, frozenset())(_native)


def _truncates(source: Any, dtype: torch.dtype | None) -> bool:
    is_whole = dtype is not None and not (dtype is torch.bool or dtype.is_floating_point or dtype.is_complex)
    return is_whole and isinstance(source, torch.Tensor) and source.is_floating_point()


def truncated(x: torch.Tensor) -> torch.Tensor:
    """Devices differ in what they make of a float that does not fit. Here NaN is 0, and int64 saturates."""
    return (x if x.dtype in IEEE else x.float()).nan_to_num(0).clamp(-_MOST, _MOST).long()


@covers("_to_copy", Way.KERNEL, Integers.NATIVE, None)
def _to_copy(x: torch.Tensor, **options: Any) -> Any:
    if not _truncates(x, options.get("dtype")):
        return NotImplemented
    return torch.ops.aten._to_copy.default(truncated(x), **options)


@covers("copy_", Way.KERNEL, Integers.NATIVE, None)
def _copy(out: torch.Tensor, x: Any, non_blocking: bool = False) -> Any:
    return out.copy_(truncated(x), non_blocking) if _truncates(x, out.dtype) else NotImplemented


@covers("channel_shuffle", Way.KERNEL, Integers.NATIVE, None)
def _channel_shuffle(x: torch.Tensor, groups: int) -> torch.Tensor:
    """On a GPU, PyTorch's own fails for some strides."""
    return laid_out(torch.channel_shuffle(x.contiguous(), groups), layout_of(x))


def _ramp(count: int, start: float, step: float, options: dict[str, Any]) -> torch.Tensor:
    """start + i step in float64, unfused."""
    return torch.arange(count, device=options.get("device") or "cpu").double() * step + start


@covers("arange", Way.KERNEL, Integers.NATIVE, None)
def _arange(*bounds: float, **options: Any) -> Any:
    if all(isinstance(bound, int) for bound in bounds) and not (dtype := options.get("dtype")):
        return NotImplemented
    like = torch.ops.aten.arange(*bounds, **options | {"device": torch.device("cpu"), "pin_memory": False})
    if not (dtype := like.dtype).is_floating_point:
        return NotImplemented
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return _ramp(len(like), start, step, options).to(dtype)


@covers("linspace", Way.KERNEL, Integers.OURS, None)
def _linspace(start: Any, end: Any, steps: int, **options: Any) -> torch.Tensor:
    require(steps >= 0, "the number of steps must not be negative")
    dtype = options.get("dtype") or torch.get_default_dtype()
    start, end = (float(each) if dtype.is_floating_point else int(each) for each in (start, end))
    values = _ramp(steps, start, (end - start) / max(steps - 1, 1), options)
    values[max(steps - 1, 1) :] = end
    return values.to(dtype)


@covers("logspace", Way.COMPOSED, Integers.OURS)
def _logspace(start: Any, end: Any, steps: int, base: float = 10.0, **options: Any) -> torch.Tensor:
    if options.get("dtype") not in (None, torch.float32):
        raise not_covered(f"aten.logspace for {options['dtype']}")
    exponents = torch.linspace(start, end, steps, device=options.get("device") or "cpu")
    return base**exponents
