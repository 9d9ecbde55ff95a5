"""Finding the decoder layers that can take the fast path, and proving each on a trial input."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..nn import fuse_mlps, join_linears
from . import _decoder
from ._attention import NAME
from ._decoder import Shape

_FAMILIES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe")
_TRIAL_TOKENS = 4


def _is_stock(module: nn.Module, role: str) -> bool:
    kind = type(module)
    is_named = kind.__name__ in [family + role for family in _FAMILIES]
    return is_named and kind.__module__.startswith("transformers.models.")


def _shape(layer: Any) -> Shape:
    """The heads are counted, since pruning some leaves the config as it was."""
    module, x = layer.self_attn, layer.input_layernorm.weight[None, None]
    heads, kv_heads = (f(x).shape[-1] // module.head_dim for f in (module.q_proj, module.k_proj))
    window = getattr(module, "sliding_window", getattr(module.config, "sliding_window", None))
    return Shape(heads, kv_heads, module.head_dim, bool(window), _decoder.kinds(layer))


def _obstacle(layer: Any, decoder: Any) -> str | None:
    if not _is_stock(layer, "DecoderLayer") or not _is_stock(layer.self_attn, "Attention"):
        return "it is not transformers' own"
    module = layer.self_attn
    norms = [x for m in (layer, module) for name, x in m.named_children() if name.endswith("norm")]
    if not all(_is_stock(norm, "RMSNorm") for norm in norms):
        return "a norm is not transformers' own"
    if "forward" in vars(layer) or _decoder.kinds(layer) is None:
        return "it has hooks, which would be skipped"
    weight, dim = layer.input_layernorm.weight, module.head_dim
    if weight.dtype not in (torch.float16, torch.bfloat16) or weight.is_meta:
        return f"it is {weight.dtype} on {weight.device}, not 16-bit on the CPU or a GPU"
    if dim % 16 or dim > 256 or len(weight) % 8:
        return f"its head dim is {dim} and its width {len(weight)}"
    if not (module.is_causal and getattr(module.config, "is_causal", True)):
        return "it is not causal"
    if len({norm.variance_epsilon for norm in module.children() if norm in norms}) > 1:
        return "its norms of q and k differ in their epsilon"
    tables = decoder.rotary_emb(weight, torch.arange(_TRIAL_TOKENS, device=weight.device)[None])
    if any(x.shape[-1] != dim or not torch.equal(*x.chunk(2, -1)) for x in tables):
        return "it does not rotate whole heads"
    try:
        return None if _passes_trial(layer) else "it computes something else on a trial input"
    except Exception as error:  # however it refuses, it is not what it was taken for
        return f"a trial input raises {error!r}"


def _passes_trial(layer: Any) -> bool:
    """Both passes get the same rows. Quarter turns and signs leave little to round."""
    weight, dim = layer.input_layernorm.weight, layer.self_attn.head_dim
    random = torch.Generator("cpu").manual_seed(0)
    signs = torch.randint(2, (1, _TRIAL_TOKENS, len(weight)), generator=random, device="cpu")
    turns = torch.randint(4, (1, _TRIAL_TOKENS, dim // 2), generator=random, device="cpu")
    angles = turns.repeat(1, 1, 2) * torch.pi / 2
    x = (signs - 0.5).to(weight)
    tables = angles.cos().round().to(weight), angles.sin().round().to(weight)
    seen: list[Tensor] = []
    mlp, training = layer.mlp, layer.self_attn.training
    # Rounding could change a router's choice, and both passes call the MLP alike.
    layer.mlp, layer.self_attn.training = nn.Identity(), False
    hook = layer.self_attn.o_proj.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    keywords = {"attention_mask": None, "position_embeddings": tables}
    try:
        seen.append(layer.forward(x, **keywords))
        seen.append(_decoder.fused(layer, _shape(layer), x, None, _decoder.Step(), keywords))
    finally:
        hook.remove()
        layer.mlp, layer.self_attn.training = mlp, training
    flat = [y.float().flatten() for y in seen]
    return len(flat) == 4 and all(
        (got - want).norm() <= 0.03 * want.norm()
        for want, got in zip(flat[:2], flat[2:], strict=True)
    )


def _is_optimised(layer: nn.Module) -> bool:
    return getattr(vars(layer).get("forward"), "func", None) is _decoder.forward


@torch.no_grad()
def optimize(model: PreTrainedModel) -> dict[str, tuple[str, ...]]:
    """Gives Llama, Mistral, Qwen2, Qwen3 and their mixtures of experts a faster pass, in place.

    A warning names each layer that is left alone, and why. The model's state keeps its names.

    Returns:
        For each layer that has the faster pass, what it fuses: "qkv" for one product, "norms",
        "rotation", and "append" if it writes straight into the cache and attends by lengths.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is of type {type(model).__name__}; expected PreTrainedModel")
    names = {module: name for name, module in model.named_modules()}
    decoders: list[Any] = [module for module in names if _is_stock(module, "Model")]
    if not decoders:
        warnings.warn(
            f"{type(model).__name__} is left alone: it holds no {', '.join(_FAMILIES)} decoder",
            stacklevel=3,
        )
    done: dict[str, tuple[str, ...]] = {}
    left: dict[str, list[str]] = {}
    for decoder in decoders:
        own_attention = decoder.config._attn_implementation
        decoder.set_attn_implementation(NAME)
        for layer in decoder.layers:
            if not _is_optimised(layer):
                if reason := _obstacle(layer, decoder):
                    left.setdefault(reason, []).append(names[layer])
                    continue
                join_linears(layer.self_attn, ("q_proj", "k_proj", "v_proj"), "qkv_proj")
                fuse_mlps(layer)
                layer.forward = partial(_decoder.forward, layer, _shape(layer))
            shape = layer.forward.args[1]
            if _decoder.kinds(layer) != shape.kinds:
                left.setdefault("it was changed after optimize", []).append(names[layer])
                continue
            joined, appends = hasattr(layer.self_attn, "qkv_proj"), not shape.windowed
            done[names[layer]] = ("qkv",) * joined + ("norms", "rotation") + ("append",) * appends
        if not any(map(_is_optimised, decoder.layers)):
            decoder.set_attn_implementation(own_attention)
        elif _decoder.with_step not in decoder._forward_pre_hooks.values():
            decoder.register_forward_pre_hook(_decoder.with_step, with_kwargs=True)
    own_inputs = "prepare_inputs_for_generation" in vars(model)
    if done and _is_stock(model, "ForCausalLM") and not own_inputs:
        prepare: Any = partial(_decoder.prepare_inputs, model)
        kind: Any = type(model)
        prepare.__wrapped__ = kind.prepare_inputs_for_generation  # generate reads its signature
        model.prepare_inputs_for_generation = prepare
    for reason, layers in left.items():
        warnings.warn(f"{', '.join(layers)}: left alone, since {reason}", stacklevel=3)
    return done
