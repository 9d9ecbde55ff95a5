"""The extension's calls as `torch.ops.tilefish` operators, for torch.compile and other tracers.

Each operator writes into outputs that its caller made, as the extension does. So the public
functions' shape logic is traced as it stands, and a fake kernel has no result to describe. The
dispatcher costs more than a launch, so a call comes this way only while `tracing()`.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_compiling

from . import _native
from ._torch import refuse_gradient

Kernel = TypeVar("Kernel", bound=Callable[..., None])

_library = torch.library.Library("tilefish", "DEF")

# An operator cannot take a Python object, so it takes a number that stands for a BlockSparse.
_matrices: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_handles = itertools.count()


def tracing() -> bool:
    """Whether a compiler, a dispatch mode such as make_fx's, or torch.jit must see this call."""
    return is_compiling() or _len_torch_dispatch_stack() > 0 or _is_tracing()


def new_handle(matrix: object) -> int:
    handle = next(_handles)
    _matrices[handle] = matrix
    return handle


def matrix_of(name: str, handle: int) -> Any:
    matrix = _matrices.get(handle)
    if matrix is None:
        raise ValueError(
            f"{name} is {handle}; expected the handle of a BlockSparse that is still alive"
        )
    return matrix


def _operator(name: str, *parameters: str) -> Callable[[Kernel], Kernel]:
    """Registers the decorated kernel, which is replaced by the operator that dispatches to it."""

    def register(kernel: Kernel) -> Kernel:
        _library.define(
            f"{name}({', '.join(parameters)}, str? variant) -> ()",
            tags=[torch.Tag.pt2_compliant_tag],
        )
        operator = getattr(torch.ops.tilefish, name).default

        # A compiled graph runs with gradients off, so this is the last chance to refuse one.
        def fake(*arguments: object) -> None:
            for parameter, value in zip(operator._schema.arguments, arguments, strict=True):
                for x in value if isinstance(value, list | tuple) else [value]:
                    if isinstance(x, Tensor):
                        refuse_gradient(parameter.name, x)

        _library.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"tilefish::{name}", fake, lib=_library)
        return operator  # type: ignore[no-any-return]

    return register


_QKV = "Tensor q, Tensor k, Tensor v, Tensor(a!) out, bool causal, float? scale, Tensor? mask"

sdpa = _operator("sdpa", _QKV)(_native.sdpa)

attention = _operator(
    "attention",
    _QKV,
    "Tensor(b!)? lse, SymInt[2] window, float softcap, Tensor? sinks, Tensor? kv_lengths",
    "Tensor? block_table, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k",
    "SymInt max_seqlen_q, SymInt max_seqlen_k",
)(_native.attention)


@_operator("attention_merge", "Tensor[] outs, Tensor[] lses, Tensor(a!) out, Tensor(b!) lse")
def attention_merge(
    outs: tuple[Tensor, ...], lses: tuple[Tensor, ...], out: Tensor, lse: Tensor,
    variant: str | None, /,
) -> None:  # fmt: skip
    _native.attention_merge(tuple(outs), tuple(lses), out, lse, variant)


@_operator("bsr_matmul", "SymInt a, Tensor b, Tensor(a!) out")
def bsr_matmul(a: int, b: Tensor, out: Tensor, variant: str | None, /) -> None:
    _native.bsr_matmul(matrix_of("a", a)._plan, b, out, variant)


# A schema has no tuples or unions, so an NVFP4 operand travels as five arguments. Its `facts` are
# the layout, rows and K, and are empty for a dense or absent operand.


def _operand(name: str) -> str:
    return (
        f"Tensor? {name}, Tensor? {name}_scales, Tensor? {name}_global_scales, "
        f"float {name}_global_scale, SymInt[] {name}_facts"
    )


def _flat(operand: "Tensor | _native._Nvfp4 | None") -> tuple[Any, ...]:
    if not isinstance(operand, tuple):
        return operand, None, None, 1.0, []
    data, scales, scale, *facts = operand
    if isinstance(scale, Tensor):
        return data, scales, scale, 1.0, facts
    return data, scales, None, scale, facts


def _joined(*flat: Any) -> Any:
    data, scales, global_scales, global_scale, facts = flat
    scale = global_scale if global_scales is None else global_scales
    return (data, scales, scale, *facts) if facts else data


@_operator(
    "nvfp4_gemm",
    *map(_operand, ("a", "b", "b2")),
    "Tensor(a!) out, Tensor? bias, Tensor? ends, int activation",
)
def _gemm(*flat: Any) -> None:
    _native.nvfp4_gemm(_joined(*flat[:5]), _joined(*flat[5:10]), _joined(*flat[10:15]), *flat[15:])


def nvfp4_gemm(
    a: "Tensor | _native._Nvfp4", b: "_native._Nvfp4", b2: "_native._Nvfp4 | None", out: Tensor,
    bias: Tensor | None, ends: Tensor | None, activation: int, variant: str | None, /,
) -> None:  # fmt: skip
    _gemm(*_flat(a), *_flat(b), *_flat(b2), out, bias, ends, activation, variant)


@_operator("nvfp4_dequantize", _operand("x"), "Tensor(a!) out")
def _dequantize(*flat: Any) -> None:
    _native.nvfp4_dequantize(_joined(*flat[:5]), *flat[5:])


def nvfp4_dequantize(x: "_native._Nvfp4", out: Tensor, variant: str | None, /) -> None:
    _dequantize(*_flat(x), out, variant)


@_operator(
    "nvfp4_quantize",
    "Tensor x, Tensor(a!) data, Tensor(b!) scales, Tensor(c!)? found_global_scales",
    "Tensor? global_scales, float global_scale, SymInt[] facts",
)
def _quantize(
    x: Tensor, data: Tensor, scales: Tensor, found: Tensor | None, given: Tensor | None,
    global_scale: float, facts: list[int], variant: str | None,
) -> None:  # fmt: skip
    out = _joined(data, scales, given if found is None else found, global_scale, facts)
    _native.nvfp4_quantize(x, out, found is not None, variant)


def nvfp4_quantize(x: Tensor, out: "_native._Nvfp4", find: bool, variant: str | None, /) -> None:
    data, scales, global_scales, global_scale, facts = _flat(out)
    found, given = (global_scales, None) if find else (None, global_scales)
    _quantize(x, data, scales, found, given, global_scale, facts, variant)
