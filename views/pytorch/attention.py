"""Masked attention that both repeats and is quick, inside compiled code on a GPU.

Transformers gives a compiled model's attention its mask as a tensor, even a plain causal one. PyTorch's
quick kernel for that adds in no fixed order, and the one that repeats takes three times as long.
FlexAttention repeats, and skips the blocks that the mask leaves out.
"""

from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

_usual = torch.nn.functional.scaled_dot_product_attention
_LEAST_TOKENS, _HEAD_SIZES = 128, (32, 64, 128)


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    """Stands in for `scaled_dot_product_attention`."""
    if not (torch.compiler.is_compiling() and attn_mask is not None and attn_mask.dtype == torch.bool):
        return _usual(query, key, value, attn_mask, dropout_p, is_causal, **options)
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    suits = query.is_cuda and dtype.itemsize == 2 and query.dim() == attn_mask.dim() == 4
    suits = suits and query.shape[-1] in _HEAD_SIZES and query.shape == key.shape == value.shape
    if dropout_p or is_causal or not suits or query.shape[2] < _LEAST_TOKENS or attn_mask.shape[1] != 1:
        return _usual(query, key, value, attn_mask, dropout_p, is_causal, **options)
    rows, _, tokens, _ = query.shape
    allowed = attn_mask[:, 0].expand(rows, tokens, tokens).contiguous()
    blocks = create_block_mask(
        lambda row, _, to, of: allowed[row, to, of], rows, None, tokens, tokens, query.device
    )
    return flex_attention(
        query.to(dtype), key.to(dtype), value.to(dtype), block_mask=blocks, scale=options.get("scale")
    )
