"""What programs and files from release 0.1.0 rely on, and the package's layers."""

import ast
import inspect
import pkgutil
from pathlib import Path

import pytest
import torch

import reference as ref
import tilefish

F16, BF16 = torch.float16, torch.bfloat16
QKV = "Tensor q, Tensor k, Tensor v, Tensor(a!) out, bool causal, float? scale, Tensor? mask"
MATRIX = (
    "Tensor? {0}, Tensor? {0}_scales, Tensor? {0}_global_scales, float {0}_global_scale, "
    "SymInt[] {0}_facts, "
)
SCHEMAS = {
    "attention": f"{QKV}, Tensor(b!)? lse, SymInt[2] window, float softcap, Tensor? sinks, "
    "Tensor? kv_lengths, Tensor? block_table, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    "SymInt max_seqlen_q, SymInt max_seqlen_k",
    "attention_merge": "Tensor[] outs, Tensor[] lses, Tensor(a!) out, Tensor(b!) lse",
    "bsr_matmul": "SymInt a, Tensor b, Tensor(a!) out",
    "bsr_product_matmul": "SymInt a, SymInt b, Tensor(a!) out",
    "nvfp4_dequantize": MATRIX.format("x") + "Tensor(a!) out",
    "nvfp4_gemm": "".join(map(MATRIX.format, ("a", "b", "b2")))
    + "Tensor(a!) out, Tensor? bias, Tensor? ends, int activation",
    "nvfp4_quantize": "Tensor x, Tensor(a!) data, Tensor(b!) scales, "
    "Tensor(c!)? found_global_scales, Tensor? global_scales, float global_scale, SymInt[] facts",
    "sdpa": QKV,
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_schema_only_gains_arguments_with_defaults(name):
    schema = getattr(torch.ops.tilefish, name).default._schema
    released = f"{SCHEMAS[name]}, str? variant"
    assert str(schema).startswith(f"tilefish::{name}({released}")
    assert all(x.has_default_value() for x in schema.arguments[released.count(",") + 1 :])


def test_an_operator_runs_without_its_later_arguments():
    q, k, v = ref.qkv("cpu", F16, 1, 5, 9)
    out = torch.empty_like(q)
    torch.ops.tilefish.sdpa(*(x.transpose(1, 2) for x in (q, k, v, out)), True, None, None, None)
    ref.assert_attention(out, ref.attention(q, k, v, causal=True, top_left=True)[0])


def spelled(function):
    """Its parameters, with a star before each that is keyword-only."""
    for p in inspect.signature(function).parameters.values():
        default = "" if p.default is p.empty else f"={getattr(p.default, '__name__', p.default)!r}"
        stars = {p.KEYWORD_ONLY: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        yield f"{stars}{p.name}{default}".replace(" ", "")


def test_a_signature_only_gains_arguments_with_defaults():
    pytest.importorskip("transformers")
    for line in Path(__file__).with_name("signatures_v1.txt").read_text().splitlines():
        name, *released = line.split()
        found = pkgutil.resolve_name(name)
        if not released:
            assert isinstance(found, property), name
            continue
        today, positional = list(spelled(found)), [x for x in released if x[0] != "*"]
        assert today[: len(positional)] == positional, name
        assert {*released} <= {*today}, name
        assert all("=" in x or x.startswith("**") for x in {*today} - {*released}), name


def stored_values(seed, *shape):
    count = torch.Size(shape).numel()
    data = (torch.arange(count // 2) * 37 + seed) % 256
    scales = torch.arange(count // 16) % 8 + 48
    return ref.decode(data.view(*shape[:-1], -1), scales.view(*shape[:-1], -1), 0.5)


def test_pickled_modules_still_open_and_run(device):
    """The file must never be made anew. It names every class that a pickle can hold."""
    path = Path(__file__).with_name("modules_v1.pt")
    stored = torch.load(path, map_location=device, weights_only=False)
    x, bias = ref.randn(device, BF16, 3, 16), torch.arange(16.0, device=device)
    assert stored["matrix"].dequantize().cpu().double().equal(stored_values(0, 16, 16))

    mlp, weights = stored["mlp"], [stored_values(seed, 16, 16).to(device) for seed in (1, 2, 3)]
    assert mlp.down_proj.bias.float().equal(bias)
    mlp.down_proj.bias.zero_()
    ref.assert_mlp(mlp(x), x, *weights, "gelu_tanh")

    second = torch.ones(3, 1, device=device)
    weights = [stored_values(seed, 2, 16, 16)[1].to(device) for seed in (4, 5, 6)]
    ref.assert_mlp(stored["experts"](x, second.long(), second), x, *weights)

    block = (torch.arange(256.0, device=device).view(16, 16) - 128) / 128
    want, magnitude = ref.product(x, block)
    got = stored["sparse"](torch.cat([ref.randn(device, BF16, 3, 16), x], 1))
    ref.assert_within(got, want + bias, torch.finfo(BF16).eps * (magnitude + bias))


def test_version_1_takes_new_state_and_runs_beside_version_2(device):
    path = Path(__file__).with_name("modules_v1.pt")
    stored = torch.load(path, map_location=device, weights_only=False)
    mlp, x = stored["mlp"], ref.randn(device, BF16, 3, 16)
    parts = ["weight", "weight_scale", "weight_scale_2"]
    for name in ("mlp", "experts"):
        names = [key for key in stored[name].state_dict() if key != "down_proj.bias"]
        assert names == [f"{layer}_proj.{p}" for layer in ("gate", "up", "down") for p in parts]

    weight, values = ref.random_nvfp4(device, 16, 16)
    new, old = tilefish.nn.NVFP4Linear(weight), stored_values(1, 16, 16).to(device)
    mlp.up_proj.load_state_dict(new.state_dict())
    assert mlp.up_proj.matrix.layout == "prepacked_v1"
    ref.assert_product(mlp.gated(x), *ref.gated(x, old, values, "gelu_tanh"))
    mlp.up_proj = new
    ref.assert_product(mlp.gated(x), *ref.gated(x, old, values, "gelu_tanh"))

    experts, routing = stored["experts"], (ref.ints(device, [[1], [0], [1]]), x[:, :1])
    want = experts(x, *routing)
    experts.gate_proj.load_state_dict(experts.gate_proj.state_dict(), assign=True)
    assert experts.gate_proj.matrix.layout != experts.up_proj.matrix.layout
    torch.testing.assert_close(experts(x, *routing), want, rtol=0.02, atol=0.02 * want.abs().max())


@pytest.mark.unpoisoned
def test_a_saved_model_opens_whole_and_takes_its_state_dict(device):
    """Release 0.1 wrote the folder, the state and the logits, which must never be made anew."""
    adapter = pytest.importorskip("tilefish.transformers")
    folder = Path(__file__).with_name("model_v1")
    stored = torch.load(folder / "state_and_logits.pt", map_location=device, weights_only=True)
    loaded = adapter.load_model(folder, device=device, progress=False)
    state = loaded.state_dict()
    assert state.keys() == stored["state"].keys()
    assert all(state[name].float().equal(x.float()) for name, x in stored["state"].items())

    fresh = type(loaded)(loaded.config).to(device, F16).eval()
    tilefish.nn.convert_mlps(fresh)
    fresh.load_state_dict(stored["state"])
    for model in (loaded, fresh):
        with torch.no_grad():
            logits = model(torch.arange(16, device=device)[None]).logits
        torch.testing.assert_close(logits, stored["logits"], rtol=0, atol=0.02)


def test_the_operators_of_exported_programs_run(device):
    ops, x, facts = torch.ops.tilefish, ref.randn(device, F16, 8, 32), [0, 8, 32]
    data, scales = (ref.random_bytes(device, 8, width) for width in (16, 2))
    found, out = torch.empty(1, device=device), torch.empty(8, 32, device=device)
    ops.nvfp4_quantize(x, data, scales, found, None, 1.0, facts, None)
    values, matrix = ref.decode(data, scales, found), (data, scales, found, 1.0, facts)
    assert values.equal(ref.values_of(tilefish.quantize_nvfp4(x)))
    ops.nvfp4_dequantize(*matrix, out, None)
    torch.testing.assert_close(out, values.float())

    absent, out = (None, None, None, 1.0, []), torch.empty(8, 8, device=device)
    ops.nvfp4_gemm(x, *absent[1:], *matrix, *absent, out, None, None, 1, None)
    ref.assert_product(out, *ref.product(x, values))
    ops.nvfp4_gemm(*matrix, *matrix, *matrix, out, None, None, 1, None)
    ref.assert_product(out, *ref.gated(values, values, values, "gelu_tanh"))


def imported_names(path, package):
    """The full dotted name of everything that a file imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            module = node.module.split(".") if node.module else []
            yield from ([*base, *module, alias.name] for alias in node.names)


def test_adapters_use_public_names_and_the_core_never_imports_them():
    adapters, root = {"transformers", "vllm"}, Path(__file__).parents[2] / "python"
    for path in (root / "tilefish").rglob("*.py"):
        package = list(path.relative_to(root).parts[:-1])
        for name in imported_names(path, package):
            if not adapters & {*package}:
                assert not adapters & {*name[:2]}, (path, name)
            elif name[0] == "tilefish" and name[:2] != package[:2]:
                assert not any(part.startswith("_") for part in name), (path, name)
