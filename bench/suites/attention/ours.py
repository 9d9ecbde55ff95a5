"""Tilefish's attention."""

from functools import partial
from typing import Any

from harness.problem import Call, Ours
from harness.record import OURS
from torch import Tensor

import tilefish

from .step import BLOCK, Inputs


def _call(x: Inputs, variant: str | None, wide_q: bool = False, listed: bool = False) -> Call:
    s = x.step
    options: dict[str, Any] = {"causal": s.causal, "variant": variant}
    queries = x.wide_queries() if wide_q else [q for q, _, _ in x.sets]
    if s.window:
        options.update(window=(s.window - 1, 0), sinks=x.sinks)
    if listed:
        api: Any = tilefish  # a build without KeyBlocks refuses
        options.update(key_blocks=api.KeyBlocks.from_mask(x.kept[None, None], block=(BLOCK, BLOCK)))
    elif s.mask:
        options.update(causal=False, mask=x.dense_mask())
    if s.page:
        options.update(kv_lengths=x.lengths, block_table=x.table)

    def call(i: int) -> Tensor:
        q, (_, k, v), out = queries[i], x.sets[i], x.outs[i]
        if s.uniform:
            q, out = (t.unflatten(0, (s.batch, -1)) for t in (q, out))
            k, v = (k, v) if s.page else x.batched(i)[1:]
            tilefish.attention(q, k, v, out=out, **options)
        else:
            cu_k, longest = None if s.page else x.cu_k, (max(s.queries), max(s.keys))
            tilefish.attention_varlen(q, k, v, x.cu_q, cu_k, *longest, out=out, **options)
        return out

    return call


def contenders(x: Inputs) -> Ours:
    forms = {OURS: partial(_call, x)}
    if x.step.fp8 and x.step.decode:
        forms[f"{OURS}/16-bit q"] = partial(_call, x, wide_q=True)
    if x.step.mask == "blocks":
        forms[f"{OURS}/key_blocks"] = partial(_call, x, listed=True)
    return forms
