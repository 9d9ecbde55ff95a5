"""What all operators share: gradients, devices, threads, streams, graphs and variants."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import forward_ad

import reference as ref
import tilefish
from reference import captured, ints, randn
from tilefish import _native, _torch

F16 = torch.float16
ROOT = Path(__file__).parents[2]


@pytest.fixture(params=["dlpack", "fallback"])
def tensor_path(request):
    """Both ways of reading tensors and streams. PyTorch before 2.10 has only the fallback."""
    if request.param == "fallback":
        _native.setup(_torch, None)
    elif _torch.EXCHANGE_API is None:
        pytest.skip("this PyTorch lacks DLPack's C exchange API")
    yield request.param
    _native.setup(_torch, _torch.EXCHANGE_API)


def make_operator(name, device):
    """An input `x`, `run(x, **options)`, and `check(out, x)` against fp64."""
    if name == "attention":
        x, k, v = ref.qkv(device, F16, 1, 2, 2000)
        return SimpleNamespace(
            x=x,
            run=lambda x, **options: tilefish.attention(x, k, v, **options),
            check=lambda out, x: ref.assert_attention(out, ref.attention(x, k, v)[0]),
        )
    if name == "nvfp4_gemm":
        weight, values = ref.random_nvfp4(device, 128, 2048)
        return SimpleNamespace(
            x=randn(device, F16, 16, 2048),
            run=lambda x, **options: tilefish.nvfp4_gemm(x, weight, **options),
            check=lambda out, x: ref.assert_product(out, *ref.product(x, values)),
        )
    dense = ref.block_sparse(device, F16, 256, 512, (128, 128))
    plan = tilefish.BlockSparse(dense, 128)
    return SimpleNamespace(
        x=randn(device, F16, 512, 64),
        run=lambda x, **options: tilefish.bsr_matmul(plan, x, **options),
        check=lambda out, x: ref.assert_product(out, *ref.product(dense, x.T)),
    )


@pytest.fixture(params=["attention", "nvfp4_gemm", "bsr_matmul"])
def operator(request):
    return request.param


def test_both_tensor_paths(device, operator, tensor_path, monkeypatch):
    op, described, describe = make_operator(operator, device), [], _torch.describe
    monkeypatch.setattr(_torch, "describe", lambda *args: described.append(1) or describe(*args))
    op.check(op.run(op.x), op.x)
    assert bool(described) == (tensor_path == "fallback")


def test_unusable_tensors(tensor_path):
    q, k, v = ref.qkv("cpu", F16)
    with pytest.raises(TypeError, match="k is of type"):
        tilefish.attention(q, k.numpy(), v)
    with pytest.raises(TypeError, match="k is sparse"):
        tilefish.attention(q, k.to_sparse(), v)
    with pytest.raises(TypeError, match=r"k has type torch\.int8"):
        tilefish.attention(q, k.to(torch.int8), v)
    with pytest.raises(ValueError, match="k has 6 dimensions"):
        tilefish.attention(q, k[None, None], v)
    with pytest.raises(NotImplementedError, match="k is on meta"):
        tilefish.attention(q, k.to("meta"), v)


class Subclass(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    """Like DTensor, it has a shape, strides and an offset, and no memory."""

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        raise NotImplementedError(operator)


def test_subclasses_with_memory_are_served(device, operator, tensor_path):
    op = make_operator(operator, device)
    for x in (op.x.as_subclass(Subclass), torch.nn.Parameter(op.x, requires_grad=False)):
        assert op.run(x).equal(op.run(op.x))


@pytest.mark.parametrize("offset", [0, 512])
def test_subclasses_without_memory_are_refused(tensor_path, offset):
    q, k, v = ref.qkv("cpu", F16)
    hollow = torch.Tensor._make_wrapper_subclass(Wrapper, v.shape, v.stride(), offset, dtype=F16)
    with pytest.raises(TypeError, match="v is a Wrapper with no memory"):
        tilefish.attention(q, k, hollow)


def negated_view(x):
    """The values of x, over memory that holds their negatives."""
    view = torch.view_as_complex(torch.stack([x, -x], -1)).conj().imag
    assert view.is_neg()
    return view


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_negated_views(tensor_path):
    """These need no copy for their layout: a mask has any, and a lone element has none."""
    q, k, v = ref.qkv("cpu", F16, 1, 3, 9, 1, 1)
    for options in ({"mask": torch.randn(3, 9)}, {"sinks": torch.tensor([2.0])}):
        views = {name: negated_view(x) for name, x in options.items()}
        assert tilefish.attention(q, k, v, **views).equal(tilefish.attention(q, k, v, **options))

    dense, b = randn("cpu", F16, 16, 16), randn("cpu", F16, 16, 1)
    plan, out = tilefish.BlockSparse(dense, 16), negated_view(torch.zeros(16, 1))
    want = ref.product(dense, b.T)
    ref.assert_product(tilefish.bsr_matmul(plan, negated_view(b)), *want)
    ref.assert_product(tilefish.bsr_matmul(plan, b, out=out), *want)

    x, values = ref.random_nvfp4("cpu", 8, 32, global_scale=0.5)
    x = tilefish.NVFP4(x.data, x.scales, negated_view(torch.tensor([0.5])))
    assert x.dequantize().double().equal(values)


def every_tensor(device):
    """Calls that take every tensor argument between them, each with its tensors by name."""
    q, k, v = ref.qkv(device, F16, 2, 4, 16, 2, 2, 16)
    a, lse = randn(device, F16, 16, 32), torch.randn(2, 2, 4, device=device)
    b, starts = ref.random_nvfp4(device, 2, 16, 32)[0], ints(device, [0, 3, 8])
    weight = {"data": b.data, "scales": b.scales, "global_scale": torch.rand(2, device=device)}
    plan = tilefish.BlockSparse(a, 16)

    def gemm(a, out, bias=None, ends=None, **weight):
        b = tilefish.NVFP4(**weight)
        if ends is None:
            return tilefish.nvfp4_gemm(a, b.prepack(), bias=bias, out=out)
        return tilefish.nvfp4_grouped_gemm(a, b, ends, out=out)

    def any_gemm(a, a_scale, bias2, **weight):
        b = tilefish.INT4(**weight).prepack()
        return tilefish.gemm(a.to(torch.float8_e4m3fn), b, b2=b, bias2=bias2, a_scale=a_scale)

    down = ref.random_nvfp4(device, 2, 32, 16, global_scale=0.01)[0]
    int4 = ref.random_plain("int4-row-zeros", device, 16, 32)

    def update(values):
        sparse = tilefish.BlockSparse(a, 16)
        sparse.update(values)
        return tilefish.bsr_matmul(sparse, a.T)

    def stored(**weight):
        state = tilefish.NVFP4(**weight).state_dict()
        assert not any(x.is_neg() for x in state.values())  # safetensors would lose the sign
        return tilefish.NVFP4.from_state_dict(state).dequantize()

    return [
        (tilefish.attention, {
            "q": q, "k": k, "v": v, "out": q.clone(), "mask": randn(device, F16, 4, 16),
            "sinks": randn(device, F16, 2), "kv_lengths": ints(device, [9, 16]),
            "block_table": ints(device, [[1], [0]]),
        }),
        (partial(tilefish.attention_varlen, max_seqlen_q=5, max_seqlen_k=5), {
            "q": q.flatten(0, 1), "k": k[0], "v": v[0], "cu_seqlens_q": starts,
            "cu_seqlens_k": starts,
        }),
        (tilefish.scaled_dot_product_attention, {"query": q, "key": q, "value": q}),
        (lambda **x: tilefish.merge_attention(**x)[0], {
            "outs": torch.stack([q, 2 * q]), "lses": torch.stack([lse, -lse]), "out": q.clone(),
        }),
        (gemm, {"a": a, "out": a.new_zeros(2, 16, 16), "bias": a[0, :16], **weight}),
        (gemm, {"a": a, "out": a.new_zeros(16, 16), "ends": ints(device, [3, 16]), **weight}),
        (partial(any_gemm, a), {
            "a_scale": torch.rand(16, device=device), "bias2": a[0, :16], "data": int4.data,
            "scales": int4.scales, "zeros": int4.zeros,
        }),
        (partial(tilefish.moe, gate=b, up=b, down=down), {
            "x": a, "expert_ids": (a[:, :2] > 0).int(), "expert_weights": a[:, :2],
            "gate_bias": a[:2, :16], "up_bias": a[2:4, :16], "down_bias": a[:2], "out": a.clone(),
        }),
        (stored, weight),
        (lambda **x: tilefish.quantize_nvfp4(**x).dequantize(), {
            "x": a, "global_scale": torch.rand(1, device=device),
        }),
        (partial(tilefish.bsr_matmul, plan), {
            "b": a.T.contiguous(), "out": a.new_zeros(16, 16),
        }),
        (lambda matrix: tilefish.bsr_matmul(tilefish.BlockSparse(matrix, 16), a.T), {"matrix": a}),
        (update, {"values": a.view(2, 16, 16)}),
    ]  # fmt: skip


def test_any_tensor_may_be_a_negated_view(device, tensor_path):
    for call, tensors in every_tensor(device):
        want = call(**tensors).clone()
        for name, x in tensors.items():
            view = torch._neg_view(torch.full_like(x, ref.NAN) if name == "out" else -x)
            assert call(**tensors | {name: view}).equal(want), name
            assert name != "out" or view.equal(want)


def test_lazy_zeros_are_refused(tensor_path):
    q, k, v = ref.qkv("cpu", F16)
    for zeros in torch._efficientzerotensor((2, *v.shape), dtype=F16):
        with pytest.raises(TypeError, match="v is a Tensor with no memory"):
            tilefish.attention(q, k, zeros)


def test_variants(device, operator):
    op, ran = make_operator(operator, device), 0
    for variant in tilefish.variants(operator, device):
        try:
            out = op.run(op.x, variant=variant)
        except NotImplementedError:  # it serves other shapes
            continue
        op.check(out, op.x)
        ran += 1
    assert ran
    with pytest.raises(ValueError, match="no_such_kernel"):
        op.run(op.x, variant="no_such_kernel")


def test_gradients_raise(operator):
    op = make_operator(operator, "cpu")
    leaf = op.x.clone().requires_grad_()
    with pytest.raises(NotImplementedError, match="requires a gradient"):
        op.run(leaf)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        op.run(forward_ad.make_dual(op.x, op.x))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            op.check(op.run(leaf, out=op.run(leaf)), op.x)


def test_weights_that_need_gradients_raise():
    weight = torch.nn.Parameter(torch.ones(16, 16))
    with pytest.raises(NotImplementedError, match="requires a gradient"):
        tilefish.quantize_nvfp4(weight)
    with pytest.raises(NotImplementedError, match="requires a gradient"):
        tilefish.BlockSparse(weight, 16)
    with pytest.raises(NotImplementedError, match="scale requires a gradient"):
        tilefish.attention(*ref.qkv("cpu", F16), scale=weight[0, 0])


def test_autograd_sees_a_write_to_out(operator):
    op = make_operator(operator, "cpu")
    out = op.run(op.x)
    loss = (out * torch.ones(1, requires_grad=True)).sum()
    op.run(op.x, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_threads_give_the_same_bits(device, operator):
    op = make_operator(operator, device)
    want = op.run(op.x)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(out, want) for out in pool.map(op.run, [op.x] * 8))


@pytest.mark.cuda
def test_mixed_devices_are_refused(operator, tensor_path):
    for here, there in (("cpu", "cuda"), ("cuda", "cpu")):
        op = make_operator(operator, here)
        with pytest.raises(ValueError, match=r"is on (cpu|cuda:0); expected (cpu|cuda:0)"):
            op.run(op.x.to(there))


@pytest.mark.cuda
def test_runs_on_the_current_stream(operator, tensor_path):
    op = make_operator(operator, "cuda")
    x, out = torch.zeros_like(op.x), op.run(op.x).fill_(ref.NAN)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # A launch on any other stream would read x before this delayed copy.
        torch.cuda._sleep(20_000_000)
        x.copy_(op.x)
        op.run(x, out=out)
    stream.synchronize()
    op.check(out, op.x)


@pytest.mark.cuda
def test_graph_replay_with_new_input(operator, tensor_path):
    op = make_operator(operator, "cuda")
    graph, out = captured(lambda: op.run(op.x))
    for _ in range(2):
        op.x.normal_()
        graph.replay()
        op.check(out, op.x)


@pytest.mark.cuda
def test_graph_replay_with_new_lengths():
    q, k, v = ref.qkv("cuda", F16, 2, 1, 2048, 8, 2, 128)
    k_pages, v_pages, table = ref.paged(k, v, 16)
    lengths = ints("cuda", [1, 1])
    options = {"causal": True, "kv_lengths": lengths}
    graph, out = captured(
        lambda: tilefish.attention(q, k_pages, v_pages, block_table=table, **options)
    )
    for new in ([2048, 17], [0, 1000]):
        lengths.copy_(ints("cuda", new))
        graph.replay()
        ref.assert_attention(out, ref.attention(q, k, v, **options)[0])


@pytest.mark.cuda
def test_graph_replay_with_new_group_sizes():
    a, ends = randn("cuda", F16, 200, 128), ints("cuda", [0, 0, 0])
    b, w = ref.random_nvfp4("cuda", 3, 96, 128)
    graph, out = captured(lambda: tilefish.nvfp4_grouped_gemm(a, b, ends))
    for new in ([150, 150, 200], [0, 3, 133]):
        ends.copy_(ints("cuda", new))
        graph.replay()
        ref.assert_product(out, *ref.grouped(a, new, lambda rows, g: ref.product(rows, w[g])))


@pytest.mark.cuda
def test_graph_that_quantises_updates_and_drops_a_plan():
    x, b = randn("cuda", F16, 64, 64), randn("cuda", F16, 64, 8)
    plan, doomed = tilefish.BlockSparse(x, 64), [tilefish.BlockSparse(x, 64)]

    def step():
        doomed.clear()
        plan.update(tilefish.quantize_nvfp4(x).dequantize(F16)[None])
        return tilefish.bsr_matmul(plan, b)

    graph, out = captured(step)
    x.normal_()
    graph.replay()
    ref.assert_product(out, *ref.product(tilefish.quantize_nvfp4(x).dequantize(F16), b.T))


def test_version_is_that_of_the_header():
    lines = (ROOT / "include/tilefish.h").read_text().splitlines()
    parts = [line.split()[-1] for line in lines if line.startswith("#define TLF_VERSION_")]
    assert tilefish.__version__ == ".".join(parts)


@pytest.mark.parametrize("page", ["python.md", "experts.md", "serving.md"])
def test_documented_examples(page):
    exec("\n".join(ref.examples(page)), {})
