"""BlockSparse, bsr_matmul and prune_blocks."""

import gc
import weakref

import pytest
import torch

from reference import NAN, assert_product, block_sparse, check_bsr, product, randn
from tilefish import BlockSparse, _native, bsr_matmul, prune_blocks, variants

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def scipy_sparse():
    return pytest.importorskip("scipy.sparse")


def bsr(offsets, columns, values, shape, index_type=torch.int32):
    indices = (torch.tensor(x, dtype=index_type, device=values.device) for x in (offsets, columns))
    return torch.sparse_bsr_tensor(*indices, values, shape, check_invariants=False)


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("block", [(16, 16), (32, 32), (64, 64), (128, 128), (256, 32), (5, 3)])
def test_block_sizes(device, dtype, block, merge):
    dense = block_sparse(device, dtype, 520, 390, block)
    a = BlockSparse(dense, block, merge=merge)
    assert (a.shape, a.block, a.dtype, a.device) == (dense.shape, block, dtype, dense.device)
    assert merge or not a.merged
    stored = a.stored_blocks * a.stored_block[0] * a.stored_block[1]
    assert min(stored, a.nbytes // 2) >= dense.cpu().count_nonzero()
    assert check_bsr(a, dense, 264).dtype == dtype


@pytest.mark.parametrize("out_dtype", [F16, BF16, F32])
@pytest.mark.parametrize("n", [1, 7, 1000])
def test_narrow_and_odd_widths(device, n, out_dtype):
    dense = block_sparse(device, F16, 64, 48, (16, 16))
    assert check_bsr(BlockSparse(dense, 16), dense, n, out_dtype=out_dtype).dtype == out_dtype


def test_a_plan_for_a_typical_n_serves_any_other(device):
    dense = block_sparse(device, F16, 1920, 1024, (32, 32))
    a = BlockSparse(dense, 32, typical_n=16)
    for n in 16, 600:
        check_bsr(a, dense, n)
    for bad in -1, 2**32 + 16:
        with pytest.raises(ValueError, match=f"typical_n is {bad}"):
            BlockSparse(dense, 32, typical_n=bad)
    with pytest.raises(TypeError, match="typical_n"):
        BlockSparse(dense, 32, typical_n=16.0)


LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.T.contiguous().T,
    "neither": lambda x: torch.stack([x, x], -1)[..., 0],
}


@pytest.mark.parametrize("out_layout", LAYOUTS)
@pytest.mark.parametrize("b_layout", LAYOUTS)
def test_layouts(device, b_layout, out_layout):
    dense, b = block_sparse(device, F16, 192, 128, (64, 64)), randn(device, F16, 128, 72)
    out = LAYOUTS[out_layout](b.new_full((192, 72), NAN))
    assert bsr_matmul(BlockSparse(dense, 64), LAYOUTS[b_layout](b), out=out) is out
    assert_product(out, *product(dense, b.T))


FORMATS = {
    "fp64 dense": lambda x: x.double(),
    "csr": lambda x: x.to_sparse_csr(),
    "csc": lambda x: x.to_sparse_csc(),
    "coo": lambda x: x.to_sparse_coo(),
    "bsr": lambda x: x.to_sparse_bsr((16, 16)),
    "bsr of other blocks": lambda x: x.to_sparse_bsr((8, 4)),
    "numpy": lambda x: x.numpy(),
    "numpy, reversed and big-endian": lambda x: x.flip(0).numpy().astype(">f8")[::-1],
    "scipy csr": lambda x: scipy_sparse().csr_array(x.numpy()),
    "scipy csc": lambda x: scipy_sparse().csc_matrix(x.numpy()),
    "scipy lil": lambda x: scipy_sparse().lil_array(x.numpy()),
    "scipy bsr": lambda x: scipy_sparse().bsr_array(x.numpy(), blocksize=(16, 16)),
}


@pytest.mark.parametrize("name", FORMATS)
def test_input_formats_and_update_from_them(device, name):
    dense = block_sparse("cpu", F16, 64, 96, (16, 16)).float()
    a = BlockSparse(FORMATS[name](dense), 16, device=device)
    want = dense.to_sparse_bsr((16, 16))
    assert a.row_offsets.tolist() == want.crow_indices().tolist()
    assert a.col_indices.tolist() == want.col_indices().tolist()
    check_bsr(a, dense)
    dense[-16:, -16:] = 0
    a.update(FORMATS[name](-2 * dense))
    check_bsr(a, -2 * dense)


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_unsorted_duplicate_columns_and_an_empty_row(device, dtype, index_type):
    def dense_of(values):
        dense = values.new_zeros(32, 48)
        dense[:16, :16], dense[:16, 32:] = values[1], values[0] + values[2]
        return dense

    # Small integers, whose sums need no rounding.
    values, later = (8 * randn(device, dtype, 2, 3, 16, 16)).round()
    a = BlockSparse(bsr([0, 3, 3], [2, 0, 2], values, (32, 48), index_type))
    assert (check_bsr(a, dense_of(values))[16:] == 0).all()
    a.update(later)
    check_bsr(a, dense_of(later))
    a.update(dense_of(values))
    check_bsr(a, dense_of(values))


def test_duplicate_entries_are_summed_before_rounding(device):
    entries = scipy_sparse().coo_array(([1e5, 3.0, -99999.0], ([1, 0, 1], [2, 0, 2])), shape=(2, 3))
    check_bsr(BlockSparse(entries, 16, device=device), torch.tensor([[3, 0, 0], [0, 0, 1]]))


def test_an_array_from_a_matrix_market_file(device, tmp_path):
    path = tmp_path / "dense.mtx"
    path.write_text("%%MatrixMarket matrix array integer general\n2 3\n1\n0\n-2\n0\n0\n7\n")
    array = pytest.importorskip("scipy.io").mmread(path)
    check_bsr(BlockSparse(array, 16, device=device), torch.tensor([[1, -2, 0], [0, 0, 7]]))
    for unusable in (1j * array, array.astype(str), pytest.importorskip("numpy.ma").array(array)):
        with pytest.raises(TypeError, match="expected real numbers"):
            BlockSparse(unusable, 16)
    with pytest.raises(ValueError, match="overflows"):
        BlockSparse(10**5 * array, 16)


@pytest.mark.parametrize("call", ["bsr_create", "bsr_product_create"])
def test_a_plan_that_does_not_fit_is_tried_again_with_the_cache_freed(call, monkeypatch):
    create, freed, temporaries = getattr(_native, call), [], []

    def crowded(*fields):
        if not freed:
            temporaries.extend(weakref.ref(x) for x in fields if isinstance(x, torch.Tensor))
            raise MemoryError("the device is full")
        return create(*fields)

    monkeypatch.setattr(_native, call, crowded)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: freed.append([x() for x in temporaries]))
    dense = block_sparse("cpu", F16, 32, 32, (16, 16))
    a = BlockSparse(dense, 16)
    assert_product(bsr_matmul(a, a), *product(dense, dense.T))
    assert freed == [[None] * len(temporaries)]


@pytest.mark.cuda
@pytest.mark.unpoisoned
def test_pytorchs_idle_cache_may_hold_the_device():
    dense = randn("cuda", F16, 8192, 8192)
    check_bsr(BlockSparse(dense, 128), dense)  # loading kernels takes memory too
    torch.cuda.empty_cache()
    torch.empty(torch.cuda.mem_get_info()[0] - dense.nbytes // 2, dtype=torch.uint8, device="cuda")
    assert torch.cuda.mem_get_info()[0] < dense.nbytes
    check_bsr(BlockSparse(dense, 128), dense)
    torch.cuda.empty_cache()


@pytest.mark.parametrize("shape", [(40, 24), (0, 24), (40, 0)])
def test_no_blocks(device, shape):
    dense = torch.zeros(shape, device=device)
    a = BlockSparse(dense, 16)
    assert a.blocks == 0
    check_bsr(a, dense)


def test_a_sparse_input_is_never_made_dense(device):
    size = 10**6 + 1
    rows, cols = [0, 77777, size - 1], [size - 1, 5, 123456]
    matrix = scipy_sparse().csr_array(([1.0, 2.0, 4.0], (rows, cols)), shape=(size, size))
    a = BlockSparse(matrix, 16, device=device)
    b = randn(device, F16, size, 1)
    assert a.blocks == 3
    want = torch.from_numpy(matrix @ b.cpu().double().numpy())
    assert torch.equal(bsr_matmul(a, b).cpu().double(), want)


@pytest.mark.cuda
def test_int32_indices_with_more_than_two_to_the_31_values():
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("it needs 24 GB of free GPU memory")
    rows, cols = 1025, 128
    values = randn("cuda", F16, rows * cols, 128, 128)
    offsets = torch.arange(rows + 1, dtype=torch.int32) * cols
    columns = torch.arange(cols, dtype=torch.int32).repeat(rows)
    matrix = torch.sparse_bsr_tensor(
        offsets.cuda(), columns.cuda(), values, (rows * 128, cols * 128), check_invariants=False
    )
    b = randn("cuda", F16, cols * 128, 8)
    out = bsr_matmul(BlockSparse(matrix), b)
    for part, got in zip(values.split(25 * cols), out.split(25 * 128), strict=True):
        dense = part.view(25, cols, 128, 128).transpose(1, 2).reshape(25 * 128, -1)
        assert_product(got, *product(dense, b.T))


@pytest.mark.parametrize("block", [None, 32])
@pytest.mark.parametrize(
    ("offsets", "columns", "place"),
    [
        ([0, 1, 2, 3], [0, 3, 1], r"col_indices\[1\]"),
        ([0, 1, 2, 3], [0, 1, -1], r"col_indices\[2\]"),
        ([0, 2, 1, 3], [0, 1, 2], r"row_offsets\[2\]"),
        ([0, 1, 2, 4], [0, 1, 2], r"row_offsets\[3\]"),
    ],
)
def test_bad_indices_are_refused_by_position(device, offsets, columns, place, block):
    matrix = bsr(offsets, columns, randn("cpu", F16, 3, 16, 16), (48, 48))
    with pytest.raises(ValueError, match=place):
        BlockSparse(matrix, block, device=device)


def test_overflow_is_an_error(device):
    dense = torch.full((16, 16), 2.0**17, device=device)
    twice = bsr([0, 2], [0, 0], torch.full((2, 16, 16), 4e4, dtype=F16, device=device), (16, 16))
    for matrix in (dense, dense.cpu().to_sparse_csr(), twice):
        with pytest.raises(ValueError, match=r"overflows torch\.float16"):
            BlockSparse(matrix, 16, device=device)
    with pytest.raises(ValueError, match=r"overflows torch\.float16"):
        BlockSparse(dense / 4, 16).update(dense[None])
    check_bsr(BlockSparse(dense, 16, dtype=BF16), dense)


def test_an_update_whose_duplicates_overflow_changes_nothing(device):
    ones = torch.ones(2, 16, 16, device=device)
    a = BlockSparse(bsr([0, 2], [0, 0], ones, (16, 16)))
    with pytest.raises(ValueError, match=r"80000\.0 overflows torch\.float16"):
        a.update(4e4 * ones)
    check_bsr(a, ones.sum(0))


def test_refusals(device):
    dense = torch.eye(32, dtype=F16).to(device)
    a = BlockSparse(dense, 16)
    with pytest.raises(ValueError, match="block is None"):
        BlockSparse(dense)
    with pytest.raises(ValueError, match="block is 0"):
        BlockSparse(dense, 0)
    with pytest.raises(TypeError, match="dtype"):
        BlockSparse(dense, 16, dtype=F32)
    with pytest.raises(NotImplementedError, match="matrix is on meta"):
        BlockSparse(dense.to("meta"), 16)
    with pytest.raises(TypeError, match="complex"):
        BlockSparse(torch.tensor([[1j]]), 16)
    with pytest.raises(TypeError, match="list"):
        BlockSparse([[1.0]], 16)
    with pytest.raises(ValueError, match=r"\bb\b"):
        bsr_matmul(a, dense[1:])
    with pytest.raises(ValueError, match=r"block \(0, 1\)"):
        a.update(torch.ones_like(dense))
    with pytest.raises(ValueError, match="values"):
        a.update(dense.view(4, 16, 16))
    check_bsr(a, dense)


def sparse_pair(device, dtype=F16, a_block=(64, 64), b_block=(64, 64), merge=False):
    """Two planned matrices whose edge blocks overhang, and their dense forms."""
    x = block_sparse(device, dtype, 520, 390, a_block)
    y = block_sparse(device, dtype, 390, 264, b_block)
    return BlockSparse(x, a_block, merge=merge), BlockSparse(y, b_block, merge=merge), x, y


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize(
    ("a_block", "b_block"),
    [
        ((128, 128), (128, 128)),
        ((256, 32), (32, 128)),
        ((16, 16), (16, 16)),
        ((64, 128), (32, 48)),
        ((32, 16), (256, 256)),
        ((5, 3), (7, 20)),
    ],
)
def test_sparse_times_sparse(device, dtype, a_block, b_block, merge):
    a, b, x, y = sparse_pair(device, dtype, a_block, b_block, merge)
    out = bsr_matmul(a, b)
    assert out.dtype == dtype
    assert_product(out, *product(x, y.T))


@pytest.mark.parametrize("out_dtype", [F16, BF16, F32])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sparse_times_sparse_outputs(device, layout, out_dtype):
    a, b, x, y = sparse_pair(device)
    out = LAYOUTS[layout](x.new_full((520, 264), NAN, dtype=out_dtype))
    assert bsr_matmul(a, b, out=out) is out
    assert_product(out, *product(x, y.T))


def test_a_plan_of_64_by_64_serves_every_variant_of_that_height(device):
    """On Hopper its values are listed both by block row and in stacks of four."""
    x, y = (block_sparse(device, F16, *shape, (64, 64)) for shape in ((700, 900), (900, 200)))
    a, b = BlockSparse(x, 64, merge=False), BlockSparse(y, 64, merge=False)
    names = [name for name in variants("bsr_matmul", device) if "_h64" in name or device == "cpu"]
    assert names
    for dense in x, x.abs():
        a.update(dense)
        want = product(dense, y.T)
        for name in names:
            out = y.new_full((700, 200), NAN)
            assert_product(bsr_matmul(a, y, out=out, variant=name), *want)
        assert_product(bsr_matmul(a, b), *want)


def test_sparse_times_sparse_variants(device):
    a, b, x, y = sparse_pair(device)
    for variant in variants("bsr_matmul", device):
        if device == "cuda" and "x" in variant:
            with pytest.raises(NotImplementedError, match="stacks"):
                a.plan_with(b, variant=variant)
        else:
            assert_product(bsr_matmul(a, b, variant=variant), *product(x, y.T))


@pytest.mark.parametrize("block", [(128, 128), (16, 16)])
def test_a_planned_product_follows_both_updates(device, block):
    a, b, x, y = sparse_pair(device, F16, block, block)
    a.plan_with(b)
    a.update(-2 * x)
    assert_product(bsr_matmul(a, b), *product(-2 * x, y.T))
    b.update(y.abs())
    assert_product(bsr_matmul(a, b), *product(-2 * x, y.abs().T))


@pytest.mark.parametrize("shape", [(32, 32, 32), (0, 32, 8), (8, 0, 8), (8, 32, 0)])
def test_patterns_that_never_meet_give_zeros(device, shape):
    m, k, n = shape
    x, y = randn(device, F16, m, k), randn(device, F16, k, n)
    x[:, 16:], y[:16] = 0, 0
    out = bsr_matmul(BlockSparse(x, 16), BlockSparse(y, 16))
    assert torch.equal(out, x.new_zeros(m, n))


def test_a_product_keeps_neither_matrix_alive(device):
    x = block_sparse(device, F16, 96, 96, (32, 32))
    a, b = BlockSparse(x, 32), BlockSparse(x, 16)
    for left, right in ((a, a), (a, b), (b, a)):
        assert_product(bsr_matmul(left, right), *product(x, x.T))
    gone = weakref.ref(b)
    del b, left, right
    gc.collect()
    assert gone() is None
    assert_product(bsr_matmul(a, a), *product(x, x.T))


def test_sparse_times_sparse_is_traced(device):
    a, b, x, y = sparse_pair(device)
    negated = torch.compile(lambda s: s * bsr_matmul(a, b), backend="aot_eager", fullgraph=True)
    assert_product(negated(x.new_tensor(-1)), *product(-x, y.T))


@pytest.mark.cuda
def test_a_planned_product_can_be_captured():
    a, b, x, y = sparse_pair("cuda", F16, (32, 32), (16, 16))
    with pytest.raises(RuntimeError, match="plan_with"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        bsr_matmul(a, b, out=x.new_zeros(520, 264))
    a.plan_with(b)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = bsr_matmul(a, b)
    b.update(-y)
    graph.replay()
    assert_product(out, *product(x, -y.T))


def test_sparse_times_sparse_refusals(device):
    a, b, x, y = sparse_pair(device)
    with pytest.raises(ValueError, match="b has 520 rows; expected a's columns, 390"):
        bsr_matmul(a, a)
    with pytest.raises(ValueError, match="b is bf16"):
        a.plan_with(BlockSparse(y, 64, dtype=BF16))
    with pytest.raises(TypeError, match="other"):
        a.plan_with(y)
    with pytest.raises(ValueError, match="out has shape"):
        bsr_matmul(a, b, out=x)
    if device == "cuda":
        with pytest.raises(ValueError, match="cpu"):
            a.plan_with(BlockSparse(y.cpu(), 64))


@pytest.mark.parametrize(("sparsity", "kept"), [(0, 20), (0.78, 4), (1, 0)])
def test_prune_keeps_the_largest_blocks(device, sparsity, kept):
    weight = randn(device, F16, 60, 40)
    blocks = [(slice(r, r + 16), slice(c, c + 8)) for r in (0, 16, 32, 48) for c in range(0, 40, 8)]
    original = weight.cpu().double()
    want = torch.zeros_like(original)
    for block in sorted(blocks, key=lambda block: -original[block].norm())[:kept]:
        want[block] = original[block]
    pruned = prune_blocks(weight, (16, 8), sparsity)
    assert torch.equal(pruned.cpu().double(), want)
    assert torch.equal(weight.cpu().double(), original)
    assert BlockSparse(pruned, (16, 8)).blocks == kept


@pytest.mark.parametrize("sparsity", [-0.1, 78, NAN])
def test_prune_refuses_a_bad_sparsity(sparsity):
    with pytest.raises(ValueError, match="sparsity"):
        prune_blocks(torch.ones(4, 4), 2, sparsity)


def test_matrix_market_samples(device, samples):
    paths = sorted(samples.glob("mtx/*.mtx"))
    assert paths
    for path in paths:
        matrix, dtype = pytest.importorskip("scipy.io").mmread(path), F16
        if path.stem == "skew_int32":
            with pytest.raises(ValueError, match="overflows"):
                BlockSparse(matrix, 32, device=device)
            dtype = BF16
        dense = torch.from_numpy(matrix.toarray()).to(dtype)
        check_bsr(BlockSparse(matrix, 32, dtype=dtype, device=device), dense)
