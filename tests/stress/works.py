"""Calls of any size, each with its inputs and an fp64 check. All results are fp16.

A builder takes the device and a variant. It, or the call, raises NotImplementedError if that
variant does not serve the problem.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise, product

import torch

import reference as ref
import tilefish
from tilefish._quantized import PREPACKED_V1

HALF, E4M3 = torch.float16, torch.float8_e4m3fn


@dataclass
class Input:
    """A tensor that each call reads, how to draw another value, and what must follow a write."""

    tensor: torch.Tensor
    draw: Callable
    written: Callable = lambda: None


@dataclass
class Work:
    shape: tuple
    device: str
    run: Callable  # takes the output
    check: Callable  # likewise
    flops: float
    inputs: dict = field(default_factory=dict)
    plan_bytes: int = 0

    def poisoned(self, *count):
        return torch.full((*count, *self.shape), ref.NAN, dtype=HALF, device=self.device)

    def result(self):
        out = self.poisoned()
        self.run(out)
        return out


def drawn(draw):
    return Input(draw(), draw)


def normal(device, *shape):
    return drawn(lambda: ref.randn(device, HALF, *shape))


def drawn_ints(device, end, *shape):
    return drawn(lambda: torch.randint(end, shape, device=device).int())


def windows(size, width, whole=1024):
    """Slices that cover a short dimension, or else both ends and the middle."""
    if size <= whole:
        return [slice(0, size)]
    return [slice(start, start + width) for start in (0, size // 2, size - width)]


def attention(device, variant, batch, seq_q, seq_k, heads, kv_heads, dim, cached=False):
    """Causal, unless there are more queries than keys. `dim` may be a pair, for k and v."""
    dim, v_dim = dim if isinstance(dim, tuple) else (dim, dim)
    inputs = {"q": normal(device, batch, seq_q, heads, dim)}
    inputs["k"], inputs["v"] = (normal(device, batch, seq_k, kv_heads, d) for d in (dim, v_dim))
    if cached:
        inputs["lengths"] = drawn_ints(device, seq_k + 1, batch)
    q, k, v = (inputs[name].tensor for name in "qkv")
    lengths, causal = inputs["lengths"].tensor if cached else None, seq_q <= seq_k

    def run(out):
        tilefish.attention(q, k, v, causal=causal, kv_lengths=lengths, out=out, variant=variant)

    def check(out):
        for b in windows(batch, 1, whole=4):
            for rows in windows(seq_q, 16):
                keys = slice(0, seq_k - (seq_q - rows.stop if causal else 0))
                want, _ = ref.attention(
                    q[b, rows], k[b, keys], v[b, keys], causal=causal,
                    kv_lengths=lengths[b] if cached else None,
                )  # fmt: skip
                ref.assert_attention(out[b, rows], want)

    pairs = seq_q * (seq_k - (seq_q - 1) / 2 if causal else seq_k)
    flops = 2 * batch * heads * (dim + v_dim) * pairs
    return Work((*q.shape[:-1], v_dim), device, run, check, flops, inputs)


def ragged(device, variant, batch, tokens, pages, page_size, dim, fp8="", pool=0):
    """A server's step: packed queries, some sequences with none, over `pages` pages each.

    `fp8` names the operands in e4m3. A dim of 576 is MLA's, where v is a part of k.
    """

    def offsets():
        starts = (torch.rand(batch + 1, device=device) ** 4 * tokens).sort().values.int()
        starts[0], starts[-1] = 0, tokens
        return starts

    def operand(name, *shape):
        return drawn(lambda: ref.randn(device, HALF, *shape).to(E4M3 if name in fp8 else HALF))

    pool, names = pool or batch * pages, "k" if dim == 576 else "kv"
    inputs = {
        "lengths": drawn_ints(device, pages * page_size + 1, batch),
        "offsets": drawn(offsets),
        "table": drawn_ints(device, pool, batch, pages),
        "q": operand("q", tokens, 4, dim),
        **{name: operand(name, pool, page_size, 1, dim) for name in names},
    }
    lengths, starts, table, q, k, *own = (each.tensor for each in inputs.values())
    v, scale = own[0] if own else k[..., :512], None
    if fp8:
        inputs["scale"] = drawn(lambda: 1 - torch.rand(1, device=device) / 2)
        scale = inputs["scale"].tensor

    def run(out):
        tilefish.attention_varlen(
            q, k, v, starts, None, tokens, 0, causal=True, kv_lengths=lengths, block_table=table,
            k_scale=scale, v_scale=scale, out=out, variant=variant,
        )  # fmt: skip

    def check(out):
        factors = ((table >= 0) & (table < pool))[..., None, None, None] * (scale if fp8 else 1)
        used = (x.view(torch.uint8)[table.clamp(0, pool - 1)].view(x.dtype) for x in (k, v))
        caches = [(x.double() * factors).flatten(1, 2) for x in used]
        slack = 0.02 if "q" in fp8 else 0  # `tilefish check` has the tight bound
        for b, (start, end) in enumerate(pairwise(starts.tolist())):
            if start < end:
                cache = (x[b, None] for x in caches)
                want, _ = ref.attention(
                    q[None, start:end], *cache, causal=True, kv_lengths=lengths[b]
                )
                ref.assert_within(out[None, start:end], want, 2**-10 * (1.5 + want.abs()) + slack)

    shape = tokens, 4, v.shape[-1]
    return Work(shape, device, run, check, 16 * tokens * pages * page_size * dim, inputs)


def key_blocks(device, variant, seq_q, seq_k, dim, block):
    """Lists of up to four entries, which may repeat or lie past the keys."""
    lists, blocks = (2, 2, -(-seq_q // block)), -(-seq_k // block)
    inputs = {"q": normal(device, 2, seq_q, 2, dim)}
    inputs |= {name: normal(device, 2, seq_k, 1, dim) for name in "kv"}
    inputs["counts"] = drawn_ints(device, 5, *lists)
    inputs["indices"] = drawn_ints(device, blocks + 1, *lists, 4)
    q, k, v, counts, indices = (each.tensor for each in inputs.values())

    def run(out):
        listed = tilefish.KeyBlocks(indices, counts, (block, block))
        tilefish.attention(q, k, v, key_blocks=listed, out=out, variant=variant)

    def check(out):
        used = indices.where(torch.arange(4, device=device) < counts[..., None], -1)
        kept = (used[..., None] == torch.arange(seq_k, device=device) // block).any(-2)
        mask = kept.repeat_interleave(block, 2)[:, :, :seq_q]
        ref.assert_attention(out, ref.attention(q, k, v, mask=mask)[0])

    return Work(q.shape, device, run, check, 64 * seq_q * block * dim, inputs)


def masked(device, variant, seq_q, seq_k, dim):
    """Each run of 128 keys is hidden, shown, or shown at random."""

    def mask():
        odds = torch.randint(3, (2, 1, 1, seq_k // 128), device=device) / 2
        return torch.rand(2, 1, seq_q, seq_k, device=device) < odds.repeat_interleave(128, -1)

    inputs = {"q": normal(device, 2, seq_q, 2, dim), "mask": drawn(mask)}
    inputs |= {name: normal(device, 2, seq_k, 1, dim) for name in "kv"}
    q, shown, k, v = (each.tensor for each in inputs.values())

    def run(out):
        tilefish.attention(q, k, v, mask=shown, out=out, variant=variant)

    def check(out):
        ref.assert_attention(out, ref.attention(q, k, v, mask=shown)[0])

    return Work(q.shape, device, run, check, 16 * seq_q * seq_k * dim, inputs)


def weights(device, *shape, scheme="nvfp4"):
    if scheme != "nvfp4":
        return ref.random_plain(scheme, device, *shape, global_scale=2**-6)
    data = ref.random_bytes(device, *shape[:-1], shape[-1] // 2)
    scales = ref.random_bytes(device, *shape[:-1], shape[-1] // 16, low=0x18, high=0x41)
    return tilefish.NVFP4(data, scales, 2**-6)


def stored(device, kind, *shape):
    """A plain matrix, and what the call reads. `kind` is "plain", "prepack 1" or a scheme."""
    if kind in ref.SCHEMES:
        plain = weights(device, *shape, scheme=kind)
        return plain, plain.prepack()
    plain = weights(device, *shape)
    return plain, plain if kind == "plain" else plain._repack(PREPACKED_V1, None)


def assert_gemm(out, variant, precision, expect):
    """`expect` takes how to read rows and a matrix. With no variant, "fp8" may run exact."""
    if precision == "exact" or "_fp8" not in (variant or "_fp8"):
        return ref.assert_product(out, *expect(lambda rows: rows, ref.values_of))
    want, size = expect(ref.rows_in_fp8, ref.weights_in_fp8)
    try:
        return ref.assert_product(out, want, size * 2**-9 / 4e-6)  # FP8 sums keep 14 bits
    except AssertionError:
        if variant:
            raise
    return assert_gemm(out, None, "exact", expect)


def gemm(device, variant, m, n, k, kind, gated=False, precision="exact"):
    a = normal(device, m, k)
    plain, b = zip(*(stored(device, kind, n, k) for _ in range(1 + gated)), strict=True)
    inputs = {"a": a, "weights": Input(b[0].data, lambda: stored(device, kind, n, k)[1].data)}
    if kind == "plain":
        inputs["scales"] = Input(b[0].scales, lambda: weights(device, n, k).scales)

    def run(out):
        b2 = b[1] if gated else None
        tilefish.gemm(a.tensor, b[0], b2=b2, precision=precision, out=out, variant=variant)

    def check(out):
        for cols, rows in product(windows(n, 256), windows(m, 64)):

            def expect(of_rows, of_matrix, cols=cols, rows=rows):
                values = (of_matrix(w.section(cols)) for w in plain)
                return (ref.gated if gated else ref.product)(of_rows(a.tensor[rows]), *values)

            assert_gemm(out[rows, cols], variant, precision, expect)

    return Work((m, n), device, run, check, 2 * m * n * k * len(b), inputs)


def grouped(device, variant, m, n, k, groups, kind, precision="exact"):
    a, (plain, b) = normal(device, m, k), stored(device, kind, groups, n, k)
    ends = drawn(lambda: torch.randint(m + 1, (groups,), device=device).sort().values.int())

    def run(out):
        tilefish.gemm(a.tensor, b, ends=ends.tensor, precision=precision, out=out, variant=variant)

    def expect(of_rows, of_matrix):
        rows, values = of_rows(a.tensor), of_matrix(plain)
        rising = ends.tensor.clamp(0, m).cummax(0).values.tolist()
        return ref.grouped(rows, rising, lambda x, g: ref.product(x, values[g]))

    def check(out):
        assert_gemm(out, variant, precision, expect)

    return Work((m, n), device, run, check, 2 * m * n * k, {"ends": ends})


def moe(device, variant, tokens, hidden, inner, experts, scheme, precision="exact"):
    """Four slots for each token. Ids repeat, and some are out of range, near or far."""
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    plain, b = zip(*(stored(device, scheme, experts, *shape) for shape in shapes), strict=True)
    choices = ref.ints(device, [*range(experts), -1, experts, -(2**31), 2**31 - 1])
    inputs = {
        "x": normal(device, tokens, hidden),
        "ids": drawn(lambda: choices[torch.randint(len(choices), (tokens, 4), device=device)]),
        "routing weights": drawn(lambda: torch.rand(tokens, 4, device=device, dtype=HALF)),
    }
    routed = [each.tensor for each in inputs.values()]

    def run(out):
        tilefish.moe(*routed, *b, precision=precision, out=out, variant=variant)

    def check(out):
        want, bound = ref.moe(*routed, *map(ref.values_of, plain))
        if precision == "fp8":  # `tilefish check` has the tight bound
            bound = 0.6 * want.square().mean(1, keepdim=True).sqrt()
        ref.assert_within(out, want, bound)

    return Work((tokens, hidden), device, run, check, 24 * tokens * hidden * inner, inputs)


def normed(x, weight):
    return x.double() * (x.double().square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight


def norm(device, variant, rows, width):
    inputs = {name: normal(device, rows, width) for name in ("x", "residual")}
    inputs["weight"] = normal(device, width)
    x, residual, weight = (each.tensor for each in inputs.values())

    def run(out):
        tilefish.add_rms_norm(x, residual, weight, 1e-5, out=out[0], sum_out=out[1])

    def check(out):
        want = torch.stack([normed(x + residual, weight), (x + residual).double()])
        ref.assert_product(out, want, want.abs())

    return Work((2, rows, width), device, run, check, 4 * rows * width, inputs)


def append(device, variant, tokens, slots):
    """The result holds q, k's cache, and v's in e4m3. Spare tokens have slots outside them."""

    def places():
        order = torch.randperm(tokens, device=device).int()
        return order.where((order < slots) | (order % 2 == 0), -(2**30))

    inputs = {name: normal(device, tokens, 2, 256 if name == "v" else 128) for name in "qkv"}
    inputs |= {"cos": normal(device, 40, 64), "sin": normal(device, 40, 64)}
    inputs |= {"positions": drawn_ints(device, 50, tokens), "slots": drawn(places)}
    inputs["weight"] = normal(device, 128)
    q, k, v, cos, sin, positions, named, weight = (each.tensor for each in inputs.values())

    def run(out):
        q_out, k_cache, v_cache = out.split([tokens, slots, slots])
        tilefish.kv_append(
            k, v, k_cache, v_cache.view(E4M3), named, q=q, q_out=q_out, q_norm=weight,
            k_norm=weight, eps=1e-5, cos=cos, sin=sin, positions=positions,
        )  # fmt: skip

    def check(out):
        order = named.where(named >= 0, tokens).argsort()[:slots]
        c, s = (table[positions.clamp(max=39), None].double() for table in (cos, sin))
        low, high = normed(torch.stack([q, k]), weight).chunk(2, -1)
        turned = torch.cat([low * c - high * s, high * c + low * s], -1)
        want = torch.cat([turned[0], turned[1, order]])
        ref.assert_product(out[:-slots], want, want.abs().max())
        assert torch.equal(out[-slots:].view(E4M3).double(), ref.e4m3(v[order])), "v's cache"

    return Work((tokens + 2 * slots, 2, 128), device, run, check, 4096 * tokens, inputs)


class Sparse:
    """A plan in which each block row has `per_row` blocks, in random columns."""

    def __init__(self, device, rows, cols, block, per_row, variant=None):
        self.block, self.cols, down = block, cols, rows // block
        self.columns = torch.rand(down, cols // block).argsort()[:, :per_row].sort().values
        values = normal(device, down * per_row, block, block)
        offsets = torch.arange(down + 1, device=device) * per_row
        matrix = torch.sparse_bsr_tensor(
            offsets, self.columns.flatten().to(device), values.tensor, (rows, cols),
            check_invariants=False,
        )  # fmt: skip
        self.plan = plan = tilefish.BlockSparse(matrix, variant=variant)
        self.values = Input(values.tensor, values.draw, lambda: plan.update(values.tensor))

    def block_rows(self):
        """Some block rows, as slices of rows with their dense values."""
        down, per_row = self.columns.shape
        for window in windows(down, 1, whole=8):
            for row in range(window.start, window.stop):
                blocks = self.values.tensor[row * per_row : (row + 1) * per_row]
                dense = blocks.new_zeros(self.cols // self.block, self.block, self.block)
                dense[self.columns[row].to(blocks.device)] = blocks
                rows = slice(row * self.block, (row + 1) * self.block)
                yield rows, dense.transpose(0, 1).reshape(self.block, self.cols)


def sparse_work(device, a, b, dense_b, variant, inputs):
    m, n = a.plan.shape[0], dense_b.shape[1]

    def run(out):
        tilefish.bsr_matmul(a.plan, b, out=out, variant=variant)

    def check(out):
        for rows, values in a.block_rows():
            for cols in windows(n, 256):
                ref.assert_product(out[rows, cols], *ref.product(values, dense_b[:, cols].T))

    flops, inputs = 2 * a.values.tensor.numel() * n, {"values": a.values, **inputs}
    return Work((m, n), device, run, check, flops, inputs, a.plan.nbytes)


def bsr(device, variant, m, n, k, block, per_row):
    a, b = Sparse(device, m, k, block, per_row, variant), normal(device, k, n)
    return sparse_work(device, a, b.tensor, b.tensor, variant, {"b": b})


def bsr_product(device, variant, m, n, k, block, per_row):
    """b has at most 8 block rows, so that all of it is in the reference."""
    a = Sparse(device, m, k, block, per_row)
    b = Sparse(device, k, n, block, n // block * 3 // 4)
    dense_b = torch.cat([values for _, values in b.block_rows()])
    return sparse_work(device, a, b.plan, dense_b, variant, {"values of b": b.values})


OPERATOR_OF = {
    attention: "attention",
    ragged: "attention",
    key_blocks: "attention",
    masked: "attention",
    gemm: "gemm",
    grouped: "gemm",
    moe: "gemm",
    bsr: "bsr_matmul",
    bsr_product: "bsr_matmul",
}
