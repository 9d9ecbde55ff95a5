"""The registered operators: opcheck, torch.compile and make_fx.

A traced call runs the kernel that an eager call runs, so the two must give the same bits.
"""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.bias import causal_lower_right
from torch.utils._python_dispatch import TorchDispatchMode

import reference as ref
import tilefish
from reference import ints, randn
from tilefish.nn import BlockSparseLinear, GatedMLP, NVFP4Experts, NVFP4Linear, QuantizedLinear

pytestmark = pytest.mark.unpoisoned
F16 = torch.float16


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def every_call(device):
    """A function of q that makes each kind of call, and a q for it."""
    q, k, v = ref.qkv(device, F16, 2, 5, 40)
    starts, lengths, ends = (ints(device, x) for x in ([0, 3, 10], [40, 7], [4, 4, 9]))
    sinks, mask = randn(device, F16, 4), torch.rand(5, 40, device=device) < 0.7
    gate, up = (ref.random_nvfp4(device, 48, 256, global_scale=s)[0].prepack() for s in (0.01, 0.1))
    experts = ref.random_nvfp4(device, 3, 32, 256, global_scale=[0.5, 0.25, 0.125])[0]
    bias = randn(device, F16, 48)
    mx = ref.random_weight("mxfp4", device, 3, 256, 256, global_scale=0.02)[0]
    int4 = ref.random_weight("int4-32-zeros", device, 48, 256)[0]
    ids, shares = torch.randint(4, (2, 5, 2), device=device), torch.rand(2, 5, 2, device=device)
    slots = torch.randperm(80, device=device)[:10].view(2, 5)
    clamped, old = tilefish.ClampedSiLU(limit=ref.INF), gate._repack(2)
    sparse = tilefish.BlockSparse(ref.block_sparse(device, F16, 128, 256, (64, 64)), 64)
    square = tilefish.BlockSparse(ref.block_sparse(device, F16, 128, 128, (64, 64)), 64)

    def calls(q):
        x, packed = q.flatten(2), q.flatten(0, 1)
        rows, heads_first = x.flatten(0, 1), [t.transpose(1, 2) for t in (q, k, v)]
        first = tilefish.attention(q, k, v, mask=mask, sinks=sinks, scale=0.2, return_lse=True)
        second = tilefish.attention(q, v, k, window=(9, 0), softcap=5.0, return_lse=True)
        quantized = tilefish.quantize_nvfp4(rows)
        cache = torch.zeros_like(k)
        return (
            *tilefish.add_rms_norm(x, -x, x[0, 0], 1e-5, weight_offset=1.0),
            tilefish.kv_append(q[:, :, :2], None, cache, None, slots, q=q, q_norm=q[0, 0, 0]),
            cache,
            tilefish.attention(q, k, v, causal=True, kv_lengths=lengths),
            tilefish.attention_varlen(packed, packed, packed, starts, starts, 7, 7, out=-packed),
            *tilefish.merge_attention([first[0], second[0]], [first[1], second[1]]),
            tilefish.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True),
            tilefish.scaled_dot_product_attention(packed, k[0, :, 0], v[0, :, 0]),
            tilefish.nvfp4_gemm(x, gate, bias=bias, out_dtype=torch.float32),
            tilefish.nvfp4_dual_gemm(quantized, gate, up, activation="gelu_tanh"),
            tilefish.nvfp4_grouped_gemm(rows, experts, ends),
            tilefish.quantize_nvfp4(rows, 0.01, scale_layout="blocked").dequantize(F16),
            tilefish.quantize(x, "int4", zero_points=True).dequantize(),
            tilefish.quantize(rows, "mxfp4").dequantize(),
            tilefish.gemm(x, int4, b2=int4, bias2=bias, activation=clamped, precision="fp8"),
            tilefish.gemm(x, old, b2=up),
            tilefish.gemm(x.to(torch.float8_e4m3fn), gate, a_scale=shares[..., :1]),
            tilefish.moe(x, ids, shares, mx, mx, mx, activation=clamped, total_experts=4),
            tilefish.moe(rows, ids[..., 0].view(-1, 1), shares[..., 0].view(-1, 1), None, mx, mx),
            tilefish.bsr_matmul(sparse, rows.T),
            tilefish.bsr_matmul(square, sparse),
        )

    return calls, q


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


class Recorder(TorchDispatchMode):
    """Keeps the arguments of the first call of each operator."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "tilefish":
            self.calls.setdefault(operator, args)
        return operator(*args, **kwargs or {})


def test_opcheck(device):
    calls, q = every_call(device)
    with Recorder() as recorder:
        calls(q)
    registered = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("tilefish::")}
    exported = {name for name in registered if "nvfp4" in name}  # only old programs call these
    assert {operator.name() for operator in recorder.calls} == registered - exported
    # Tracing is the slow part, and is the same on every device.
    quick = ("test_schema", "test_autograd_registration", "test_faketensor")
    for operator, args in recorder.calls.items():
        torch.library.opcheck(operator, args, **({} if device == "cpu" else {"test_utils": quick}))


def test_eager_calls_skip_the_dispatcher():
    calls, q = every_call("cpu")
    with torch.autograd.profiler.profile() as profile:
        calls(q)
    names = {event.name.partition("::")[0] for event in profile.function_events}
    assert "aten" in names and "tilefish" not in names


def test_one_graph_holds_every_call(device):
    calls, q = every_call(device)
    compiled = torch.compile(calls, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert_same(compiled(q.normal_()), calls(q))


def test_make_fx_records_the_calls():
    calls, q = every_call("cpu")
    graph = make_fx(calls)(q)
    assert_same(graph(q.normal_()), calls(q))


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_records_the_call():
    q, k, v = ref.qkv("cpu", F16)
    # Later versions of PyTorch keep the tracer only under this name.
    traced = torch.jit._trace.trace(lambda q: tilefish.attention(q, k, v), q, check_trace=False)
    assert_same(traced(q.normal_()), tilefish.attention(q, k, v))


class Block(torch.nn.Module):
    """Attention and every module of tilefish.nn."""

    def __init__(self, device):
        super().__init__()

        def weight(*shape):
            return ref.random_nvfp4(device, *shape, global_scale=0.03)[0]

        self.qkv = NVFP4Linear(weight(192, 64), randn(device, F16, 192))
        formats = ("mxfp4", "mxfp4", "int4-32-zeros")
        plain = (ref.random_plain(name, device, 64, 64, global_scale=0.03) for name in formats)
        self.mlp = GatedMLP(*map(QuantizedLinear, plain), tilefish.ClampedSiLU())
        self.experts = NVFP4Experts(*(weight(4, 64, 64) for _ in range(3)))
        self.sparse = BlockSparseLinear(ref.block_sparse(device, F16, 64, 64, (32, 32)), 32)

    def dense_part(self, x):
        q, k, v = self.qkv(x).view(1, -1, 3, 1, 64).unbind(2)
        return self.sparse(self.mlp(tilefish.attention(q, k, v, causal=True).view(-1, 64)))

    def forward(self, x):
        weights, index = x[:, :4].float().softmax(-1).topk(2)
        return self.experts(self.dense_part(x), index, weights)


def test_modules_compile_once_for_any_length():
    block = Block("cpu")
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.inference_mode():
        for tokens, is_warm in ((9, False), (30, True)):
            x = randn("cpu", F16, tokens, 64)
            with torch._dynamo.config.patch(error_on_recompile=is_warm):
                assert_same(compiled(x), block(x))


def test_inductor(device):
    """On a GPU it also captures and replays its own CUDA graph."""
    block = Block(device)
    mode = "reduce-overhead" if device == "cuda" else None
    compiled = torch.compile(block.dense_part, fullgraph=True, mode=mode)
    with torch.inference_mode():
        for _ in range(3):
            x = randn(device, F16, 16, 64)
            assert_same(compiled(x), block.dense_part(x))


@pytest.mark.cuda
def test_modules_in_a_graph_on_a_side_stream():
    block, x = Block("cuda"), randn("cuda", F16, 16, 64)
    block(x)
    graph, out = ref.captured(lambda: block(x))
    block.load_state_dict(Block("cuda").state_dict() | block.sparse.state_dict(prefix="sparse."))
    x.normal_()
    graph.replay()
    assert_same(out, block(x))


def test_compiled_call_writes_out_and_leaves_other_rows():
    x, starts = randn("cpu", F16, 10, 2, 64), ints("cpu", [0, 6])

    def call(out):
        return tilefish.attention_varlen(x, x, x, starts, starts, 6, 6, out=out)

    out = torch.full_like(x, ref.NAN)
    assert torch.compile(call, fullgraph=True, backend="aot_eager")(out) is out
    ref.assert_attention(out[None, :6], ref.attention(*[x[None, :6]] * 3)[0])
    assert out[6:].isnan().all()


def test_inductor_writes_views_at_their_offsets(device):
    """The second length makes each offset a symbol."""
    weight, values = ref.random_nvfp4(device, 32, 32)
    stack = ref.random_nvfp4(device, 1, 32, 32)[0]
    sparse = tilefish.BlockSparse(values, 16)

    def calls(x, starts, buffer):
        x = x[1]
        q, rows = x.view(1, -1, 2, 16), buffer.view(10, -1, 2, 16)
        _, lse = tilefish.attention(q, q, q, return_lse=True, out=rows[1:2])
        tilefish.attention_varlen(q[0], q[0], q[0], starts, starts, 9, 9, out=rows[2])
        tilefish.merge_attention([q], [lse], out=rows[3][None])
        tilefish.nvfp4_gemm(x[None], weight, out=buffer[4:5])
        tilefish.nvfp4_dual_gemm(x, weight, weight, out=buffer[5])
        tilefish.nvfp4_grouped_gemm(x, stack, starts[1:], out=buffer[6])
        tilefish.bsr_matmul(sparse, x.T, out=buffer[7].T)
        tilefish.bsr_matmul(sparse, sparse, out=buffer[8, -32:])
        tilefish.moe(x, (x[:, :2] > 0).int(), x[:, :2], stack, stack, stack, out=buffer[9])

    compiled, starts = torch.compile(calls, fullgraph=True), ints(device, [0, 9])
    for tokens in (40, 47):
        x, want = randn(device, F16, 2, tokens, 32), randn(device, F16, 10, tokens, 32)
        got = want.clone()
        calls(x, starts, want)
        compiled(x, starts, got)
        assert_same(got, want)


@pytest.fixture
def scalar_outputs():
    needed = torch.__version__ < "2.10"  # later versions take this from fullgraph
    with torch._dynamo.config.patch({"capture_scalar_outputs": True} if needed else {}):
        yield


def test_max_seqlen_may_be_a_tensor(device, scalar_outputs):
    x, starts = randn(device, F16, 10, 2, 64), ints(device, [0, 3, 10])

    def call(longest):
        out = torch.zeros_like(x)
        return tilefish.attention_varlen(x, x, x, starts, starts, longest, longest, out=out)

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for longest in (7, 5):
        assert_same(compiled(ints(device, longest)), call(longest))


def test_causal_bias_and_autocast_are_traced():
    q, k, v = (x.transpose(1, 2) for x in ref.qkv("cpu", torch.float32, 1, 5, 9, 2, 2))
    sdpa, bias = tilefish.scaled_dot_product_attention, causal_lower_right(5, 9)
    with torch.autocast("cpu", F16):
        got = torch.compile(sdpa, fullgraph=True, backend="aot_eager")(q, k, v, bias)
    assert_same(got, sdpa(q.half(), k.half(), v.half(), bias))


def test_export_records_the_calls():
    block, x = Block("cpu"), randn("cpu", F16, 9, 64)
    program = torch.export.export(block, (x,), strict=False)
    assert_same(program.module()(x.normal_()), block(x))


def test_gradients_raise_when_compiled_or_dispatched():
    q, k, v = ref.qkv("cpu", F16)
    k = k.clone().requires_grad_()
    compiled = torch.compile(tilefish.attention, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="k requires a gradient"):
        compiled(q, k, v)
    with pytest.raises(NotImplementedError, match="k requires a gradient"):
        torch.ops.tilefish.sdpa(v, k, v, torch.empty_like(v), False, None, None, None)
    with torch.no_grad():
        assert_same(compiled(q, k, v), tilefish.attention(q, k, v))


def test_a_dead_plan_is_refused():
    b = randn("cpu", F16, 16, 16)
    handle = tilefish.BlockSparse(b, 16)._handle
    with pytest.raises(ValueError, match="still alive"):
        torch.ops.tilefish.bsr_matmul(handle, b, b.clone(), None)
