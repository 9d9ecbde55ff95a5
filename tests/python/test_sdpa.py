"""scaled_dot_product_attention against PyTorch's own, run in fp64."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import tilefish
from reference import assert_attention, attention, randn
from tilefish import scaled_dot_product_attention as sdpa

F16 = torch.float16


def check(q, k, v, mask=None, **options):
    out = sdpa(q, k, v, mask, **options)
    if mask is not None and mask.is_floating_point():
        mask = mask.double()
    want = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), mask, **options)
    assert out.dtype == q.dtype
    assert_attention(out, want)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.3}])
@pytest.mark.parametrize(("seq_q", "seq_k"), [(40, 150), (150, 40), (1, 9)])
def test_causal_is_top_left(device, dtype, seq_q, seq_k, options):
    k, v = randn(device, dtype, 2, 2, 3, seq_k, 64)
    check(randn(device, dtype, 2, 3, seq_q, 64), k, v, **options)


@pytest.mark.parametrize(
    ("q_batch", "k_batch", "mask_batch", "enable_gqa"),
    [
        ((), (), (), False),
        ((3,), (3,), (3,), False),
        ((2, 6), (2, 6), (2, 1), False),
        ((2, 6), (2, 2), (6,), True),
        ((2, 6), (2, 1), (), False),
        ((2, 6), (1, 3), (1, 1), True),
        ((2, 1), (2, 4), (), False),
        ((2, 4), (), (2, 4), False),
        ((2, 3, 4), (2, 3, 4), (3, 1), False),
        ((2, 3, 4), (2, 1, 2), (2, 1, 4), True),
    ],
)
def test_leading_dimensions_and_masks(device, q_batch, k_batch, mask_batch, enable_gqa):
    q, (k, v) = randn(device, F16, *q_batch, 9, 32), randn(device, F16, 2, *k_batch, 21, 32)
    mask = randn(device, F16, *mask_batch, 9, 21)
    for attn_mask in (None, mask, mask > -0.5):
        check(q, k, v, attn_mask, enable_gqa=enable_gqa)


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("batch", [(2, 3), (3,)])
@pytest.mark.parametrize(("seq_q", "seq_k"), [(5, 9), (9, 9), (9, 5)])
def test_causal_biases(device, batch, seq_q, seq_k):
    q, (k, v) = randn(device, F16, *batch, seq_q, 32), randn(device, F16, 2, *batch, seq_k, 32)
    parts = [x.reshape(-1, 3, *x.shape[-2:]).transpose(1, 2) for x in (q, k, v)]
    for bias, top_left in ((causal_upper_left, True), (causal_lower_right, False)):
        want = attention(*parts, causal=True, top_left=top_left)[0].transpose(1, 2)
        assert_attention(sdpa(q, k, v, bias(seq_q, seq_k)), want.reshape(q.shape))


class Labelled(torch.Tensor):
    pass


class Rule(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs)


def test_masks_that_stand_for_a_rule_are_never_read():
    q, mask = randn("cpu", F16, 1, 8, 8, 16), torch.randn(8, 8)
    for run in (lambda m: sdpa(q, q, q, m), lambda m: tilefish.attention(q, q, q, mask=m)):
        assert run(mask.as_subclass(Labelled)).equal(run(mask))
        with pytest.raises(TypeError, match="mask is a Rule"):
            run(mask.as_subclass(Rule))
    with pytest.raises(TypeError, match="mask is a CausalBias"):
        tilefish.attention(q, q, q, mask=causal_lower_right(8, 8))
    with pytest.raises(ValueError, match="causal over 5 queries and 9 keys"):
        sdpa(q, q, q, causal_lower_right(5, 9))
    with pytest.raises(ValueError, match="is_causal"):
        sdpa(q, q, q, causal_lower_right(8, 8), is_causal=True)


def test_transposed_inputs(device):
    q, k, v = randn(device, F16, 2, 33, 3, 4, 64).permute(2, 0, 3, 1, 4)
    check(q, k, v, is_causal=True)
    check(q.mT.contiguous().mT, k, v)


def test_refusals(device):
    q = randn(device, F16, 1, 4, 8, 16)
    with pytest.raises(NotImplementedError, match="dropout_p"):
        sdpa(q, q, q, None, 0.1)
    with pytest.raises(NotImplementedError, match="float32"):
        sdpa(q.float(), q.float(), q.float())
    with pytest.raises(NotImplementedError, match="gradient"):
        sdpa(q, q, q.clone().requires_grad_())
    with pytest.raises(NotImplementedError, match="head dim 8"):
        sdpa(q, q, q[..., :8])
    with pytest.raises(ValueError, match="enable_gqa"):
        sdpa(q, q[:, :2], q[:, :2])
    with pytest.raises(ValueError, match="is_causal"):
        sdpa(q, q, q, q[..., :8], is_causal=True)
    with pytest.raises(ValueError, match="key has shape"):
        sdpa(q, q[0, 0, 0], q)
