"""tilefish.nn against fp64 on the decoded weights, and its state, moves and conversion."""

import copy
import io
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import reference as ref
import tilefish
from reference import randn
from tilefish.nn import (
    BlockSparseLinear,
    Experts,
    GatedMLP,
    NVFP4Experts,
    NVFP4GatedMLP,
    NVFP4Linear,
    QuantizedLinear,
    convert_mlps,
    fuse_mlps,
    join_linears,
)

BF16 = torch.bfloat16
FORMATS = ("nvfp4", "mxfp4", "int4")


class MLP(nn.Module):
    def __init__(self, act_fn=None, bias=False, inner=112):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(64, inner, bias), nn.Linear(64, inner, bias)
        self.down_proj = nn.Linear(inner, 64, bias)
        self.act_fn = act_fn or nn.SiLU()
        self.up_proj.weight.data *= 10  # the two global scales differ

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class ClampedMLP(MLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(-50, 50))


class ResidualMLP(MLP):
    def forward(self, x, residual=0):
        return super().forward(x) + residual


class TokensOnlyMLP(MLP):
    def forward(self, x):
        tokens, _ = x.shape
        return super().forward(x).view(tokens, -1)


class StackedExperts(nn.Module):
    def __init__(self, mlps):
        super().__init__()
        both = [torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]) for mlp in mlps]
        self.gate_up_proj = nn.Parameter(torch.stack(both))
        self.down_proj = nn.Parameter(torch.stack([mlp.down_proj.weight for mlp in mlps]))
        self.act_fn = nn.SiLU()


def quantized(linear):
    x = tilefish.quantize_nvfp4(linear.weight.detach())
    return ref.decode(x.data, x.scales, x.global_scale)


def weights_of(mlp):
    return [quantized(linear) for linear in (mlp.gate_proj, mlp.up_proj, mlp.down_proj)]


def test_linear(device, dtype):
    dense = nn.Linear(48, 100).to(device)
    x = randn(device, dtype, 2, 5, 48)
    want, magnitude = ref.product(x, quantized(dense))
    ref.assert_product(NVFP4Linear.from_dense(dense)(x), want + dense.bias.detach(), magnitude)


@pytest.mark.parametrize("name, act_fn", [("silu", nn.SiLU()), ("gelu_tanh", nn.GELU("tanh"))])
def test_gated_mlp(device, dtype, name, act_fn):
    dense, x = MLP(act_fn).to(device), randn(device, dtype, 2, 5, 64)
    mlp = NVFP4GatedMLP.from_dense(dense)
    assert mlp.activation == name
    ref.assert_mlp(mlp(x), x, *weights_of(dense), name)


@pytest.mark.parametrize("form", [list, StackedExperts])
def test_experts(device, form):
    mlps = [MLP().to(device) for _ in range(4)]
    experts = NVFP4Experts.from_dense(form(mlps))
    x, weights = randn(device, torch.float16, 3, 50, 64), torch.rand(3, 50, 2, device=device)
    # Expert 1 gets no token, and -1 and 4 are no expert.
    index = torch.tensor([-1, 0, 2, 3, 4], device=device)[torch.randint(5, (3, 50, 2))]
    want = magnitude = 0
    for e, mlp in enumerate(mlps):
        gate, up, down = weights_of(mlp)
        out, size = ref.product(ref.gated(x, gate, up)[0], down)
        share = (weights * (index == e)).sum(-1, keepdim=True)
        want, magnitude = want + share * out, magnitude + share * (size + 2 * out.abs())
    ref.assert_within(experts(x, index, weights), want, 0.55 * torch.finfo(x.dtype).eps * magnitude)
    assert experts(x[0, :0], index[0, :0], weights[0, :0]).shape == (0, 64)


def test_the_weight_of_an_absent_expert_is_not_read(device):
    experts, x = NVFP4Experts.from_dense([MLP()] * 4).to(device), randn(device, BF16, 3, 64)
    index = torch.tensor([[4, 4], [-1, 2], [2, 2**40]], device=device)
    weights = torch.tensor([[ref.NAN, ref.NAN], [ref.INF, 1], [1, ref.NAN]], device=device)
    got = experts(x, index, weights)
    assert got[0].equal(torch.zeros_like(x[0])) and got[1:].any(1).all()
    assert got.equal(experts(x, index, weights.nan_to_num(0, 0)))


def test_modules_of_every_format(device, dtype, scheme):
    plain = [ref.random_plain(scheme, device, 3, 64, 64, global_scale=0.05) for _ in range(3)]
    values, biases = [*map(ref.values_of, plain)], randn(device, dtype, 3, 3, 64)
    x, activation = randn(device, dtype, 9, 64), tilefish.ClampedSiLU(limit=0.5)
    routing = torch.randint(6, (9, 2), device=device), torch.rand(9, 2, device=device)
    options = dict(zip(("gate_bias", "up_bias", "down_bias"), biases, strict=True))
    options |= {"activation": activation, "first_expert": 2, "total_experts": 6}
    got = Experts(*plain, **options)(x, *routing)
    ref.assert_within(got, *ref.moe(x, *routing, *values, **options))
    options = {"activation": "relu_squared", "weights_first": True}
    got = Experts(None, *plain[1:], **options)(x, *routing)
    ref.assert_within(got, *ref.moe(x, *routing, None, *values[1:], **options))

    plain = [ref.random_plain(scheme, device, 64, 64, global_scale=0.05) for _ in range(3)]
    gate, up, down = map(ref.values_of, plain)
    mlp = GatedMLP(*map(QuantizedLinear, plain, biases[0]), activation)
    hidden = mlp.gated(x)
    ref.assert_product(hidden, *ref.gated(x, gate, up, activation, *biases[0, :2]))
    ref.assert_product(mlp(x), *ref.product(hidden, down, biases[0, 2]))


def test_each_module_passes_its_precision_on(monkeypatch):
    asked = []
    for name in ("gemm", "moe"):
        call = getattr(tilefish, name)
        monkeypatch.setattr(
            f"tilefish.nn._quantized.{name}",
            lambda *args, call=call, **more: asked.append(more["precision"]) or call(*args, **more),
        )
    mlp = GatedMLP.from_dense(MLP())
    run(mlp)
    mlp.precision = "fp8"
    run(mlp)
    mlp.up_proj.precision = "exact"
    run(mlp)
    run(Experts.from_dense([MLP()] * 2, precision="fp8"))
    assert asked == ["exact", "exact", "fp8", "fp8", "exact", "fp8", "fp8"]


def test_experts_take_any_routing_types_and_let_a_router_learn(device):
    experts, x = MODULES["experts"]().to(device), randn(device, BF16, 3, 64)
    index = torch.tensor([[0, 1], [1, 1], [2, 0]], device=device)
    weights = torch.rand(3, 2, device=device)
    want = experts(x, index, weights)
    assert experts(x, index.to(torch.uint8), weights.double()).equal(want)
    alone = torch.stack([experts(x, index[:, [j]], weights[:, :1] ** 0) for j in range(2)], 1)
    got = experts(x, index, weights.requires_grad_())
    got.sum().backward()
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(weights.grad, alone.float().sum(-1))


@pytest.mark.parametrize("gated", [True, False])
def test_experts_whose_result_is_narrower_than_their_input(device, gated):
    shapes, x = ((3, 32, 64), (3, 32, 64), (3, 24, 32)), randn(device, BF16, 2, 9, 64)
    plain, values = zip(*(ref.random_nvfp4(device, *shape) for shape in shapes), strict=True)
    ids, weights = torch.randint(5, (2, 9, 2), device=device), randn(device, BF16, 2, 9, 2)
    options = {"up_bias": randn(device, BF16, 3, 32), "first_expert": 1}
    gate, gate_values = (plain[0], values[0]) if gated else (None, None)
    got = NVFP4Experts(gate, *plain[1:], **options)(x, ids, weights)
    padded = nn.functional.pad(values[2], (0, 0, 0, 40))
    want, bound = ref.moe(x, ids, weights, gate_values, values[1], padded, **options)
    ref.assert_within(got, want[..., :24], bound[..., :24])


def test_state_of_another_format_is_refused():
    layers = [QuantizedLinear(ref.random_plain(scheme, "cpu", 16, 256)) for scheme in ref.SCHEMES]
    for source, target in itertools.permutations(layers, 2):
        before = target.packed.clone()
        with pytest.raises(RuntimeError, match="weight"):
            target.load_state_dict(source.state_dict(), strict=False)
        assert target.packed.equal(before)


@pytest.mark.parametrize("name", FORMATS[1:])
def test_convert_to_another_format(name):
    model = nn.Sequential(MLP(inner=96), StackedExperts([MLP(inner=96)]))
    linears = model[0].gate_proj, model[0].up_proj, model[0].down_proj
    weights = [ref.values_of(tilefish.quantize(x.weight.detach(), name)) for x in linears]
    assert convert_mlps(model, name, precision="fp8") == ["0", "1"]
    assert [(type(x), x.precision) for x in model] == [(GatedMLP, "fp8"), (Experts, "fp8")]
    x = randn("cpu", BF16, 3, 64)
    ref.assert_mlp(model[0](x), x, *weights)


def test_block_sparse_linear(device, dtype):
    dense = nn.Linear(100, 70).to(device, dtype).requires_grad_(False)
    layer, x = BlockSparseLinear.from_dense(dense, 16, 0.6), randn(device, dtype, 2, 5, 100)
    assert layer.matrix.blocks == 14
    want, magnitude = ref.product(x, tilefish.prune_blocks(dense.weight, 16, 0.6))
    bound = torch.finfo(dtype).eps * (want.abs() + dense.bias.abs()) + 4e-6 * magnitude
    ref.assert_within(layer(x), want + dense.bias, bound)


MODULES = {
    "linear": lambda: NVFP4Linear.from_dense(nn.Linear(64, 40).to(BF16)),
    "mlp": lambda: NVFP4GatedMLP.from_dense(MLP()),
    "experts": lambda: NVFP4Experts.from_dense([MLP(), MLP()]),
    "mxfp4": lambda: GatedMLP.from_dense(MLP(bias=True, inner=96), "mxfp4", precision="fp8"),
    "int4": lambda: Experts.from_dense([MLP(bias=True), MLP(bias=True)], "int4", zero_points=True),
    "sparse": lambda: BlockSparseLinear.from_dense(nn.Linear(64, 80).to(BF16), 16, 0.5),
}


def run(module, device="cpu", dtype=BF16):
    x = torch.arange(3 * 64).sin().view(3, 64).to(device, dtype)
    if isinstance(module, Experts):
        return module(x, torch.tensor([[1], [0], [1]], device=device), x[:, :1].to(BF16))
    return module(x)


@pytest.mark.parametrize("name", MODULES)
def test_state_moves_and_copies(device, name):
    source = MODULES[name]()
    state, on_cpu = copy.deepcopy(source.state_dict()), run(source)
    target = MODULES[name]().to(device)
    want = run(source.to(device), device)
    torch.testing.assert_close(want.cpu(), on_cpu, rtol=0.03, atol=0.03)
    assert not run(target, device).equal(want)
    target.load_state_dict(state)
    for module in (target, copy.deepcopy(source), pickle.loads(pickle.dumps(source))):
        assert run(module, device).equal(want)
    for key, value in target.to("cpu").state_dict().items():
        assert value.flatten().view(torch.uint8).equal(state[key].flatten().view(torch.uint8))


@pytest.mark.parametrize("name", MODULES)
def test_casts_keep_scales_in_fp32(name):
    module = MODULES[name]()
    scales = {k: v for k, v in module.state_dict().items() if k.endswith("weight_scale_2")}
    assert run(module.float().half(), dtype=torch.float16).dtype == torch.float16
    assert all(module.state_dict()[k].equal(v) for k, v in scales.items())


@pytest.mark.parametrize("name", MODULES)
def test_autocast_casts_an_fp32_input(device, name):
    module = MODULES[name]().to(device)
    with torch.autocast(device, BF16):
        got = run(module, device, torch.float32)
    assert got.equal(run(module, device))


@pytest.mark.parametrize("name", MODULES)
def test_type_leaves_the_stored_bytes_alone(name):
    module = MODULES[name]()
    want = run(module.to(BF16))
    assert run(module.type(BF16)).equal(want)


@pytest.mark.parametrize("name", MODULES)
def test_map_location_places_a_saved_module(device, name):
    module = MODULES[name]()
    for source, target in ((device, "cpu"), ("cpu", device)):
        file = io.BytesIO()
        torch.save(module.to(source), file)
        file.seek(0)
        loaded = torch.load(file, map_location=target, weights_only=False)
        assert run(loaded, target).equal(run(module.to(target), target))


@pytest.mark.parametrize("name", MODULES)
def test_state_may_hold_parameters(name):
    source, target = MODULES[name](), MODULES[name]()
    state = source.state_dict()
    target.load_state_dict({k: nn.Parameter(x, x.is_floating_point()) for k, x in state.items()})
    assert run(target).equal(run(source))


def test_editing_a_sparse_state_changes_the_layer_only_when_loaded():
    weight = torch.zeros(16, 64, dtype=BF16)
    weight[:, :16] = randn("cpu", BF16, 16, 16)
    layer = BlockSparseLinear(weight, 16)
    before, state = run(layer), layer.state_dict()
    state["weight_col_indices"] += 1
    state["weight_values"] *= 2
    assert run(copy.deepcopy(layer)).equal(before)
    layer.load_state_dict(state)
    assert run(layer).equal(run(BlockSparseLinear(2 * weight.roll(16, 1), 16)))


def test_a_sparse_layer_with_no_inputs_gives_its_bias():
    bias = randn("cpu", BF16, 8)
    layer = BlockSparseLinear(torch.zeros(8, 0, dtype=BF16), 16, bias)
    assert layer(torch.zeros(2, 3, 0, dtype=BF16)).equal(bias.expand(2, 3, 8))


@pytest.mark.parametrize(
    "convert", [NVFP4Linear.from_dense, lambda dense: BlockSparseLinear.from_dense(dense, 16)]
)
def test_from_dense_with_a_computed_weight(convert):
    dense = nn.Linear(64, 32).to(BF16)
    normed = parametrizations.weight_norm(copy.deepcopy(dense))
    dense.weight.data = normed.weight.detach()
    assert run(convert(normed)).equal(run(convert(dense)))
    with pytest.raises(TypeError, match=r"linear\.weight .*prune\.remove"):
        convert(prune.identity(dense, "weight"))


def test_state_is_in_checkpoint_layout_and_only_the_prepack_is_held():
    weight = ref.random_nvfp4("cpu", 256, 256, global_scale=0.3)[0]
    layer = NVFP4Linear(weight)
    state = layer.state_dict()
    assert list(state) == ["weight", "weight_scale", "weight_scale_2"]
    assert state["weight"].equal(weight.data) and state["weight_scale_2"].equal(torch.tensor(0.3))
    assert state["weight_scale"].dtype == torch.float8_e4m3fn
    assert state["weight_scale"].view(torch.uint8).equal(weight.scales)
    assert layer.matrix.layout == "prepacked_v2"
    assert sum(x.nbytes for x in layer.buffers()) == weight.nbytes + 4


def test_assigning_fills_a_module_on_the_meta_device():
    source, target = MODULES["mlp"](), MODULES["mlp"]().to("meta")
    facts = [{k: (x.shape, x.dtype) for k, x in m.state_dict().items()} for m in (source, target)]
    assert facts[0] == facts[1]
    with pytest.raises(RuntimeError, match=r"up_proj\.weight is on meta; expected assign=True"):
        target.load_state_dict(source.state_dict())
    target.load_state_dict(source.state_dict(), assign=True)
    assert run(target).equal(run(source))


def test_new_values_for_the_same_pattern_keep_the_plan():
    layer = BlockSparseLinear(ref.block_sparse("cpu", BF16, 64, 64, (16, 16)), 16)
    plan, before, state = layer.matrix, run(layer), layer.state_dict()
    layer.load_state_dict(state | {"weight_values": 2 * state["weight_values"]})
    assert layer.matrix is plan and run(layer).equal(2 * before)


@pytest.mark.parametrize(
    "name, key, change, message",
    [
        ("mlp", "up_proj.weight_scale", lambda x: x[1:], "up_proj.weight_scale has shape"),
        ("mlp", "up_proj.weight_scale_2", lambda x: x * ref.NAN, "up_proj.weight_scale_2 is nan"),
        ("mlp", "up_proj.weight", lambda x: x.float(), "up_proj.weight has type"),
        ("mlp", "up_proj.weight", None, "up_proj.weight is missing"),
        ("mlp", "up_proj.weight", lambda x: x.tolist(), "up_proj.weight is of type list"),
        ("mxfp4", "up_proj.weight_scale", lambda x: x.half(), "up_proj.weight, as MXFP4: scales"),
        ("mxfp4", "up_proj.weight_scale_2", lambda x: x * ref.INF, "global_scale is inf"),
        ("int4", "up_proj.weight_scale", lambda x: x.bfloat16(), "scales has type"),
        ("int4", "up_proj.weight_zero_point", None, "weight_zero_point is missing"),
        ("sparse", "weight_col_indices", lambda x: x + 9, "weight: col_indices"),
        ("sparse", "weight_values", lambda x: x[:, :8], "weight_values has shape"),
    ],
)
def test_bad_state_is_refused_by_name(name, key, change, message):
    module = MODULES[name]()
    before, state = run(module), module.state_dict()
    value = state.pop(key)
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(state | ({key: change(value)} if change else {}), strict=False)
    assert run(module).equal(before)


@pytest.mark.parametrize("part", ["comfy_quant", "pre_quant_scale"])
def test_state_of_another_scheme_is_refused(part):
    module, state = MODULES["linear"](), MODULES["linear"]().state_dict()
    before = module.packed.clone()
    with pytest.raises(RuntimeError, match=f"{part} belongs to another scheme"):
        module.load_state_dict(state | {part: torch.ones(64)}, strict=False)
    assert module.packed.equal(before)


def test_bad_arguments():
    with pytest.raises(NotImplementedError, match="act_fn is GELU"):
        NVFP4GatedMLP.from_dense(MLP(nn.GELU()))
    with pytest.raises(ValueError, match="only some experts' gate_proj has a bias"):
        Experts.from_dense([MLP(bias=True), MLP()])
    with pytest.raises(TypeError, match="weight is of type INT4; expected NVFP4"):
        NVFP4Linear.from_dense(nn.Linear(32, 16), "int4")
    with pytest.raises(ValueError, match="precision is 'fp4'"):
        GatedMLP.from_dense(MLP(), precision="fp4")
    with pytest.raises(ValueError, match="expected the format of gate_proj"):
        GatedMLP(*(QuantizedLinear.from_dense(nn.Linear(32, 32), f) for f in FORMATS))
    with pytest.raises(ValueError, match="down_proj has shape"):
        NVFP4GatedMLP(*[MODULES["linear"]()] * 3)
    with pytest.raises(ValueError, match="multiple of 16"):
        NVFP4Linear.from_dense(nn.Linear(40, 16))
    with pytest.raises(TypeError, match="linear is of type MLP"):
        NVFP4Linear.from_dense(MLP())
    with pytest.raises(ValueError, match="top_k_index has shape"):
        MODULES["experts"]()(randn("cpu", BF16, 3, 64), torch.zeros(2, 1), torch.zeros(2, 1))
    with pytest.raises(TypeError, match="top_k_index has type"):
        MODULES["experts"]()(randn("cpu", BF16, 3, 64), *torch.rand(3, 2).topk(1))
    with pytest.raises(TypeError, match="bias is of type bool"):
        BlockSparseLinear(torch.ones(16, 16), 16, bias=True)
    with pytest.raises(TypeError, match="dtype is 'half'"):
        BlockSparseLinear(torch.ones(16, 16), 16, dtype="half")
    with pytest.raises(TypeError, match="x is of type list"):
        MODULES["sparse"]()([1.0] * 64)
    for name in MODULES:
        x = randn("cpu", BF16, 3, 64).requires_grad_()
        routing = (
            (torch.zeros(3, 1).long(), torch.ones(3, 1)) if name in ("experts", "int4") else ()
        )
        with pytest.raises(NotImplementedError, match="requires a gradient"):
            MODULES[name]()(x, *routing)


def test_convert_fuses_only_what_the_dual_gemm_computes():
    moe = nn.ModuleDict({"gate": nn.Linear(64, 2), "experts": StackedExperts([MLP(), MLP()])})
    unfused = {"exact": MLP(nn.GELU()), "biased": MLP(bias=True), "clamped": ClampedMLP()}
    others = {"mlp": moe, "head": nn.Linear(64, 64), "kept": MLP(), "odd": MLP(inner=40)}
    model = nn.ModuleDict({"plain": MLP()} | unfused | others).eval()
    weights, x = weights_of(model.plain), randn("cpu", BF16, 3, 64)
    with pytest.warns(UserWarning, match="odd.down_proj stays dense"):
        assert convert_mlps(model, skip=["kept"]) == ["plain", *unfused, "mlp.experts", "odd"]
    assert isinstance(model.plain, NVFP4GatedMLP) and isinstance(moe.experts, NVFP4Experts)
    ref.assert_mlp(model.plain(x), x, *weights)
    for name, mlp in unfused.items():
        assert model[name] is mlp and isinstance(mlp.up_proj, NVFP4Linear)
    assert {type(x) for x in (moe.gate, model.head, model.kept.up_proj)} == {nn.Linear}
    assert not any(module.training for module in model.modules())
    with pytest.raises(ValueError, match="skip has 'typo'"):
        convert_mlps(model, skip=["typo"])
    with pytest.raises(ValueError, match="no dense MLP"):
        convert_mlps(model.head)


@pytest.mark.parametrize("kind", [ResidualMLP, TokensOnlyMLP])
def test_convert_keeps_a_forward_that_is_called_another_way(kind):
    model = nn.Sequential(kind())
    assert convert_mlps(model) == ["0"]
    assert type(model[0]) is kind and isinstance(model[0].up_proj, NVFP4Linear)


def test_fusing_loses_no_hook_and_no_forward():
    class Doubled(QuantizedLinear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(*(MLP() for _ in range(5)))
    for mlp, name in itertools.product(model, ("gate_proj", "up_proj", "down_proj")):
        setattr(mlp, name, QuantizedLinear.from_dense(getattr(mlp, name)))
    model[0].register_forward_hook(lambda *_: None)
    model[1].gate_proj.register_forward_pre_hook(lambda _, args: -args[0])
    model[2].up_proj.__class__ = Doubled
    model[3].up_proj.forward = lambda x: model[0].up_proj(x)
    model[4].down_proj.register_forward_hook(lambda _, args, out: -out)
    want = [run(mlp) for mlp in model]
    assert fuse_mlps(model) == ["4"]
    torch.testing.assert_close([run(mlp) for mlp in model], want, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("make", [MLP, lambda: StackedExperts([MLP()])])
@pytest.mark.parametrize(
    "target, error", [(torch.float64, TypeError), ("meta", NotImplementedError)]
)
def test_a_refused_conversion_changes_nothing(make, target, error):
    model = nn.Sequential(StackedExperts([MLP()]), make().to(target), MLP())
    before = list(model.modules())
    with pytest.raises(error, match=r"1\.gate_"):
        convert_mlps(model)
    assert list(model.modules()) == before


def test_joining_overwrites_nothing_and_ignores_no_state():
    mlp, names = MLP(), ["gate_proj", "up_proj"]
    with pytest.raises(ValueError, match="joined_name is 'down_proj'"):
        join_linears(mlp, names, "down_proj")
    with pytest.raises(ValueError, match=r"names has '0\.up_proj'"):
        join_linears(nn.Sequential(mlp), ["0.up_proj"], "both")
    assert join_linears(mlp, names, "both")
    report = mlp.load_state_dict(dict(mlp.named_parameters()), strict=False)
    assert report.unexpected_keys == ["both.weight"]


def test_convert_leaves_skipped_and_pruned_layers_dense():
    model = nn.ModuleDict({"first": MLP(), "second": MLP()})
    prune.identity(model.second.up_proj, "weight")
    with pytest.raises(TypeError, match="skip is 'first'"):
        convert_mlps(model, skip="first")
    with pytest.warns(UserWarning, match=r"stay dense.*: second\.up_proj$"):
        assert convert_mlps(model, skip=iter(["first"])) == ["second"]
    assert type(model.first.up_proj) is type(model.second.up_proj) is nn.Linear


def test_a_layer_that_has_run_follows_its_buffers_and_pickles_without_its_view():
    (first, _), (second, values) = (ref.random_nvfp4("cpu", 16, 32) for _ in range(2))
    layer, x = NVFP4Linear(first), ref.randn("cpu", torch.float16, 3, 32)
    layer(x)
    assert layer.matrix is layer.matrix and "_kept" not in layer.__getstate__()
    got = torch.func.functional_call(layer, dict(NVFP4Linear(second).named_buffers()), x)
    ref.assert_product(got, *ref.product(x, values))
    assert layer(x).equal(NVFP4Linear(first)(x))
