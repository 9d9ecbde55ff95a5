"""The extension's calls as `torch.ops.tilefish` operators, for torch.compile and other tracers.

Each operator writes into outputs that its caller made, as the extension does. So the public
functions' shape logic is traced as it stands, and a fake kernel has no result to describe. The
dispatcher costs more than a launch, so a call comes this way only while `tracing()`.

An operator and the extension's call of its name take the same fields, listed in native/calls.c.
"""

import itertools
import re
import string
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from . import _native
from ._torch import refuse_gradient

_library = torch.library.Library("tilefish", "DEF")
OPERATORS = torch.ops.tilefish

# The default of a field that follows `variant`. That of an optional one is None.
_ZEROS = {"bool": "False", "int": "0", "SymInt": "0", "float": "0.0", "SymInt[]": "[]"}

# An operator cannot take a Python object, so it takes a number that stands for a BlockSparse.
_matrices: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_handles = itertools.count()


def tracing() -> bool:
    """Whether Dynamo, a dispatch mode (export's, make_fx's) or torch.jit must see this call."""
    return is_dynamo_compiling() or _len_torch_dispatch_stack() > 0 or _is_tracing()


def new_handle(matrix: object) -> int:
    handle = next(_handles)
    _matrices[handle] = matrix
    return handle


def _matrix(name: str, handle: int) -> Any:
    matrix = _matrices.get(handle)
    if matrix is None:
        raise ValueError(
            f"{name} is {handle}; expected the handle of a BlockSparse that is still alive"
        )
    return matrix


def _bsr_matmul(a: int, *rest: object) -> None:
    _native.bsr_matmul(_matrix("a", a)._plan, *rest)


def _bsr_product_matmul(a: int, b: int, out: Tensor, variant: str | None) -> None:
    _native.bsr_product_matmul(_matrix("a", a)._product(_matrix("b", b), variant), out, None)


# Every other operator's kernel is the extension's call.
_KERNELS: dict[str, Callable[..., None]] = {
    "bsr_matmul": _bsr_matmul,
    "bsr_product_matmul": _bsr_product_matmul,
}


def _schema(fields: list[tuple[str, str, int, int]]) -> str:
    parameters, appended = [], False
    for name, form, written, optional in fields:
        text = form.format(name=name, written="(!)" * written, optional="?" * optional)
        for parameter in text.split(", "):
            kind = parameter.split()[0]
            if appended:
                parameter += "=None" if kind.endswith("?") else f"={_ZEROS[kind]}"
            parameters.append(parameter)
        appended |= name == "variant"
    aliases = iter(string.ascii_lowercase)
    return re.sub("!", lambda _: f"{next(aliases)}!", ", ".join(parameters))


def _fix_offset(x: Tensor) -> None:
    """Specialises the graph on all that a view's offset is computed from.

    Inductor takes such an offset for 0 in a tensor that an operator writes. Other outputs are
    written whole and then copied, which would cost too much for a cache.
    """
    offset: Any = x.storage_offset()
    if type(offset) is not int and not offset.node.expr.is_Symbol:
        for symbol in sorted(offset.node.expr.free_symbols, key=str):
            offset.node.shape_env.evaluate_expr(symbol)


def _register(name: str, schema: str, call: Callable[..., None]) -> None:
    _library.define(f"{name}({schema}) -> ()", tags=[torch.Tag.pt2_compliant_tag])
    parameters = getattr(OPERATORS, name).default._schema.arguments
    defaults = [parameter.default_value for parameter in parameters]

    # The dispatcher leaves out the last arguments if they have their default values.
    def kernel(*arguments: object) -> None:
        call(*arguments, *defaults[len(arguments) :])

    # A compiled graph runs with gradients off, so this is the last chance to refuse one.
    def fake(*arguments: object) -> None:
        for parameter, value in zip(parameters, arguments, strict=False):
            for x in value if isinstance(value, list | tuple) else [value]:
                if isinstance(x, Tensor):
                    refuse_gradient(parameter.name, x)
                    if parameter.name in ("k_cache", "v_cache"):
                        _fix_offset(x)

    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tilefish::{name}", fake, lib=_library)


for _name, _fields in _native.operators().items():
    _register(_name, _schema(_fields), _KERNELS.get(_name) or getattr(_native, _name))

# Inductor may replace a clone with the view that it came from, but must run this.
_library.define("_copy(Tensor x) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
_library.impl("_copy", torch.clone, "CompositeExplicitAutograd")
torch.library.register_fake("tilefish::_copy", torch.empty_like, lib=_library)
