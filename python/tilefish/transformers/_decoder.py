"""The forward pass of an optimised decoder layer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer, StaticLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .. import add_rms_norm, attention, attention_varlen, kv_append
from ..nn import GatedMLP
from ._attention import NAME, PAGED_NAME, is_irrelevant

_HALF_TYPES = (torch.float16, torch.bfloat16)


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    windowed: bool
    kinds: tuple[type, ...] | None


def _is_hooked(module: Any) -> bool:
    """transformers' own hooks only collect outputs, and its kernels from the hub compute alike."""
    if "forward" in module.__dict__ and "_kernel_repo" not in module.__dict__:
        return True
    if not (module._forward_hooks or module._forward_pre_hooks):
        return False
    hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    owners = [getattr(hook, "__module__", None) or "" for hook in hooks]
    return not all(x.startswith("transformers.") for x in owners)


def kinds(layer: Any) -> tuple[type, ...] | None:
    """The classes of the modules that `fused` skips or feeds bare rows; None if one is hooked."""
    children = layer._modules
    module = children["self_attn"]
    norms = children["input_layernorm"], children["post_attention_layernorm"]
    parts = module, *norms, *module._modules.values()
    return None if any(map(_is_hooked, parts)) else tuple(map(type, parts))


class Step:
    """What the layers of one forward pass share. The first that needs a thing makes it."""

    def __init__(self) -> None:
        self.rotary: tuple[Tensor, Tensor] | None = None
        self.places: dict[int, tuple[Tensor, Tensor]] = {}
        self.spans: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self.is_named: bool | None = None
        self.is_usual: bool | None = None


class _Room:
    """Memory into which a dynamic cache grows, where transformers would copy it at every step.

    The cache holds views of the part in use. Whatever else changes it, such as beam search, gives
    it other tensors, and then it gets a new room.
    """

    def __init__(self, held: Any, like: Tensor, batch: int, needed: int) -> None:
        self.size = needed + max(256, needed // 8)
        self.used = held.get_seq_length()
        shape = batch, like.shape[1], self.size, like.shape[2]
        self.keys, self.values = like.new_zeros(shape), like.new_zeros(shape)
        if self.used:
            self.keys[:, :, : self.used] = held.keys
            self.values[:, :, : self.used] = held.values
        self.pages = self.keys.transpose(1, 2), self.values.transpose(1, 2)
        self.shown: tuple[Tensor, ...] = ()

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of the cache makes its own

    def serves(self, held: Any, count: int) -> bool:
        return (
            held.keys is self.shown[0]
            and held.values is self.shown[1]
            and self.used + count <= self.size
            and (torch.is_inference_mode_enabled() or not self.keys.is_inference())
        )

    def take(self, held: Any, count: int) -> None:
        self.used += count
        self.shown = self.keys.narrow(2, 0, self.used), self.values.narrow(2, 0, self.used)
        held.keys, held.values = self.shown


def _places(start: int | Tensor, size: int, batch: int, count: int, k: Tensor) -> Any:
    """The new tokens' slots in a cache with one page for each sequence, and the new lengths."""
    rows = torch.arange(count, device=k.device) + start
    slots = torch.arange(0, batch * size, size, device=k.device)[:, None] + rows
    if isinstance(start, Tensor):
        torch._assert_async(rows[-1] < size, "the static cache is full")
        slots = slots.where(rows < size, -1)
    return slots.flatten(), (rows[-1:] + 1).int().repeat(batch)


def _open(held: Any, step: Step, k: Tensor, batch: int, count: int) -> Any:
    """Makes room in a cache layer, and gives its keys, its values, their slots and the lengths."""
    if not held.is_initialized:
        nothing = k.new_empty(batch, k.shape[1], 0, k.shape[2])
        held.lazy_initialization(nothing, nothing)
    is_static = type(held) is StaticLayer
    if (is_static or held.keys.numel()) and len(held.keys) != batch:
        raise ValueError(f"the cache holds {len(held.keys)} sequences; expected {batch}")
    if is_static:
        start, pages = (
            held.cumulative_length,
            (held.keys.transpose(1, 2), held.values.transpose(1, 2)),
        )
    else:
        room = vars(held).get("tilefish_room")
        if room is None or not room.serves(held, count):
            room = held.tilefish_room = _Room(held, k, batch, held.get_seq_length() + count)
        start, pages = room.used, room.pages
        room.take(held, count)
    size = pages[0].shape[1]
    if size not in step.places:
        step.places[size] = _places(start, size, batch, count, k)
    if is_static:
        start.add_(count)
    return *pages, *step.places[size]


def _after_padding(
    q: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, padding: Tensor, step: Step,
    scale: float,
) -> Tensor:  # fmt: skip
    """Decodes with left padding. Each KV head's keys are a packed sequence that starts after it."""
    batch, size, heads, dim = keys.shape
    if size not in step.spans:
        rows = torch.arange(batch * heads + 1, dtype=torch.int32, device=q.device)
        skipped = padding[:, None].expand(batch, heads).flatten()
        used = (lengths - padding)[:, None].expand(batch, heads).flatten().contiguous()
        step.spans[size] = rows, rows * size + torch.nn.functional.pad(skipped, (0, 1)), used
    rows, starts, used = step.spans[size]
    keys, values = (x.transpose(1, 2).reshape(-1, 1, dim) for x in (keys, values))
    return attention_varlen(
        q.reshape(batch * heads, -1, dim), keys, values, rows, starts, 1, size, scale=scale,
        kv_lengths=used,
    )  # fmt: skip


def _writable(cache: Any, index: int, x: Tensor) -> Any:
    """The cache's layer, if it is one to which the kernels can append."""
    if cache is None or cache.offloading or type(cache).update is not Cache.update:
        return None
    if index >= len(cache.layers):
        if cache.layer_class_to_replicate is not DynamicLayer:
            return None
        cache.layers.extend(DynamicLayer() for _ in range(len(cache.layers), index + 1))
    held: Any = cache.layers[index]
    kind = type(held)
    if kind is StaticLayer or (kind is DynamicLayer and not torch.compiler.is_compiling()):
        return held if not held.is_initialized or held.keys.dtype == x.dtype else None
    return None


def _attend(
    module: Any, shape: Shape, x: Tensor, batch: int, count: int, cache: Any, step: Step,
    keywords: dict[str, Any],
) -> Tensor:  # fmt: skip
    """Attention for the normed rows x, up to the output projection."""
    heads, kv_heads, dim, windowed, _ = shape
    children, mask = module._modules, keywords.pop("attention_mask", None)
    if "qkv_proj" in children:
        qkv = children["qkv_proj"](x).view(batch * count, heads + 2 * kv_heads, dim)
        q, k, v = qkv.split_with_sizes((heads, kv_heads, kv_heads), 1)
    else:
        q, k, v = (children[f"{name}_proj"](x).view(len(x), -1, dim) for name in "qkv")
    if step.rotary is None:
        cos, sin = (
            table[..., : dim // 2].expand(batch, count, -1).reshape(batch * count, -1)
            for table in keywords["position_embeddings"]
        )
        step.rotary = cos, sin
    options: dict[str, Any] = {"q": q, "cos": step.rotary[0], "sin": step.rotary[1]}
    if "q_norm" in children:
        options["q_norm"], options["k_norm"] = children["q_norm"].weight, children["k_norm"].weight
        options["eps"] = children["q_norm"].variance_epsilon

    if step.is_usual is None:  # the attention function serves, or refuses, any other call
        step.is_usual = (
            all(is_irrelevant(name, given) for name, given in keywords.items())
            and keywords.get("cu_seq_lens_q") is None
            and getattr(module.config, "is_causal", True)
        )
    held = _writable(cache, module.layer_idx, x) if step.is_usual and not windowed else None
    if held is None:
        turned = k.new_empty(k.shape)
        slots = torch.arange(len(k), device=k.device)
        turned_q: Any = kv_append(k, None, turned, None, slots, **options)
        q, k, v = (y.view(batch, count, -1, dim).transpose(1, 2) for y in (turned_q, turned, v))
        if cache is not None:
            k, v = cache.update(k, v, module.layer_idx)
        function = ALL_ATTENTION_FUNCTIONS[module.config._attn_implementation]
        out: Tensor = function(module, q, k, v, mask, scaling=module.scaling, **keywords)[0]
        return out

    keys, values, slots, lengths = _open(held, step, k, batch, count)
    turned_q = kv_append(k, v, keys, values, slots, **options)
    padding = keywords.get("tilefish_padding")
    if isinstance(padding, Tensor) and count == 1:
        return _after_padding(turned_q, keys, values, lengths, padding, step, module.scaling)
    q = turned_q.view(batch, count, heads, dim)
    if mask is None or padding is False:
        return attention(q, keys, values, causal=True, scale=module.scaling, kv_lengths=lengths)
    seen = held.keys.shape[2]
    return attention(
        q, keys[:, :seen], values[:, :seen], scale=module.scaling, mask=mask[..., :seen],
        kv_lengths=lengths,
    )  # fmt: skip


def fused(
    layer: Any, shape: Shape, x: Tensor, cache: Any, step: Step, keywords: dict[str, Any]
) -> Any:
    children = layer._modules
    module, mlp = children["self_attn"], children["mlp"]
    batch, count, width = x.shape
    rows = x.reshape(batch * count, width)
    first, second = children["input_layernorm"], children["post_attention_layernorm"]
    normed = add_rms_norm(rows, None, first.weight, first.variance_epsilon)[0]
    attended = _attend(module, shape, normed, batch, count, cache, step, keywords)
    projected = module._modules["o_proj"](attended.reshape(batch * count, -1))
    normed, rows = add_rms_norm(projected, rows, second.weight, second.variance_epsilon)
    if isinstance(mlp, GatedMLP) and not (_is_hooked(mlp) or _is_hooked(mlp._modules["down_proj"])):
        out = rows + mlp(normed)  # which spares both products their reshaping
        return out.view(batch, count, width)
    return rows.view(batch, count, width) + mlp(normed.view(batch, count, width))


def forward(layer: Any, shape: Shape, hidden_states: Tensor, *args: Any, **keywords: Any) -> Any:
    """The layer's own forward serves whatever `fused` was not written for."""
    # transformers has had both names for the cache.
    name = "past_key_values" if "past_key_values" in keywords else "cache"
    cache, step = keywords.get(name), keywords.pop("tilefish_step", None) or Step()
    module = layer._modules["self_attn"]
    is_unchanged = kinds(layer) == shape.kinds
    if is_unchanged and step.is_named is None:  # a config is slow to ask
        step.is_named = module.config._attn_implementation in (NAME, PAGED_NAME)
    if (
        args
        or not (is_unchanged and step.is_named)
        or (module.training and module.attention_dropout)
        or hidden_states.dtype not in _HALF_TYPES
        or not (cache is None or isinstance(cache, Cache))
        or torch.is_autocast_enabled(hidden_states.device.type)
    ):
        return type(layer).forward(layer, hidden_states, *args, **keywords)
    keywords.pop(name, None)
    return fused(layer, shape, hidden_states, cache, step, keywords)


def with_step(_: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """A hook on the decoder, which hands its keywords to every layer."""
    return args, {**keywords, "tilefish_step": Step()}


def prepare_inputs(model: Any, *args: Any, **keywords: Any) -> Any:
    """Tells the layers, outside any compiled graph, where lengths can stand in for the mask.

    `tilefish_padding` is False for no padding, or for left padding each sequence's count of it.
    """
    prepare, mask = type(model).prepare_inputs_for_generation, keywords.get("attention_mask")
    if len(args) > 1 or not (mask is None or (isinstance(mask, Tensor) and mask.dim() == 2)):
        return prepare(model, *args, **keywords)
    if mask is None or mask.all():
        if keywords.get("past_key_values") is not None:  # else positions would mean packing
            keywords["attention_mask"] = None  # which transformers would expand at every step
        return prepare(model, *args, **keywords) | {"tilefish_padding": False}
    inputs, shown = prepare(model, *args, **keywords), mask.bool()
    if (shown[:, 1:] >= shown[:, :-1]).all():
        inputs["tilefish_padding"] = (~shown).sum(1, dtype=torch.int32).to(model.device)
    return inputs
