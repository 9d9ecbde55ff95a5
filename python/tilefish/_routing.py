"""Sending a model's calls of PyTorch's scaled_dot_product_attention to Tilefish."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ._sdpa import scaled_dot_product_attention
from ._torch import HALF_TYPES, PLAIN_TYPES

_PYTORCHS = torch._C._nn.scaled_dot_product_attention


def _obstacle(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
    dropout_p: float = 0.0, is_causal: bool = False, **_: Any,
) -> str | None:  # fmt: skip
    """What a compiled call, which cannot catch the library's refusal, must know beforehand."""
    tensors = [query, key, value]
    if attn_mask is not None and type(attn_mask) in PLAIN_TYPES:  # a CausalBias answers nothing
        tensors.append(attn_mask)
    if dropout_p:
        return "dropout"
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return "gradients"
    if query.device.type not in ("cpu", "cuda"):
        return f"tensors on {query.device.type}"
    if any(x.is_nested or type(x) not in PLAIN_TYPES for x in tensors[:3]):
        return "nested tensors or a subclass"
    if query.dtype not in HALF_TYPES and not (
        query.dtype == torch.float32 and torch.is_autocast_enabled(query.device.type)
    ):
        return f"type {query.dtype}"
    dims = [x.shape[-1] for x in tensors[:3]]
    if any(dim != dims[0] or dim % 8 or not 8 <= dim <= 512 for dim in dims):
        return "head dims that differ, or are no multiple of 8 up to 512"
    if is_causal and attn_mask is not None:
        return "a mask with is_causal"
    return None


class route_sdpa(TorchFunctionMode):
    """Inside this context, and in this thread, Tilefish takes each call of PyTorch's
    `scaled_dot_product_attention` that it can serve. PyTorch keeps the others.

    Attributes:
        served: the eager calls that Tilefish took.
        declined: those that it left, by reason.
    """

    def __init__(self) -> None:
        super().__init__()
        self.served = 0
        self.declined: Counter[str] = Counter()

    def __enter__(self) -> "route_sdpa":
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not _PYTORCHS:
            return func(*args, **kwargs)
        reason = _obstacle(*args, **kwargs)
        if torch.compiler.is_compiling():
            return func(*args, **kwargs) if reason else _ours(*args, **kwargs)
        if reason is None:
            try:
                out = _ours(*args, **kwargs)
                self.served += 1
                return out
            except (NotImplementedError, TypeError, ValueError) as refusal:
                reason = str(refusal)
        self.declined[reason] += 1
        return func(*args, **kwargs)


def _ours(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    out = scaled_dot_product_attention(query, key, value, *args, **kwargs)
    device = query.device.type
    # Under autocast PyTorch's result has autocast's type, even where the inputs have the other.
    return out.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else out
