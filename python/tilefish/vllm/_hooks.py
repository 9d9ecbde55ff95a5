"""Every place where the plug-in enters vLLM.

vLLM's registries put a plug-in's kernels last, have none for experts, and cannot fall back for
one attention layer. So the functions that choose are wrapped, and still make every other choice.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.online.requantization import is_requantization_source
from vllm.model_executor.model_loader import utils as loading
from vllm.platforms import current_platform
from vllm.v1.attention import selector
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

import tilefish

from . import _attention, _experts, _linear
from ._mla import TilefishMLABackend
from ._report import summary
from ._schemes import READERS, Reader
from ._settings import Settings
from ._storage import Storage

_logger = init_logger("vllm.tilefish")  # vLLM shows only the loggers under its own


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the function that it replaces, and then that function's arguments."""
    stock = getattr(owner, name)
    setattr(owner, name, wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs)))


@cache
def _device_refusal() -> str | None:
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        return f"the platform {current_platform.device_name}"
    if not tilefish.variants("gemm", current_platform.device_type):
        return "no kernel for this GPU: see `tilefish info`"
    return None


def _named_backend(kernels: Any, layer: Any, storage: Storage) -> Any:
    if not isinstance(layer, LinearBase):
        return kernels.moe_backend
    scheme = "mixed_precision" if storage.dialect.format == "int4" else storage.dialect.format
    own = (kernels.linear_backend_per_quant or {}).items()
    return next((backend for key, backend in own if key.startswith(scheme)), kernels.linear_backend)


def _weights_refusal(layer: Any, storage: Storage) -> str | None:
    """What in this engine's settings rules out a 4-bit layer."""
    config = get_current_vllm_config()
    offload, backend = config.offload_config, _named_backend(config.kernel_config, layer, storage)
    reasons = {
        f"the back end is set to {backend}": backend != "auto",
        "activations that are not 16-bit": config.model_config.dtype == torch.float32,
        "LoRA": config.lora_config is not None,
        "batch invariance": envs.VLLM_BATCH_INVARIANT,
        "offloaded weights": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "online requantisation": is_requantization_source(),
    }
    return next((reason for reason, holds in reasons.items() if holds), _device_refusal())


class _Plugin:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.unserved: list[str] = []  # arguments of the attention layer being made
        self.attention_refusals: set[str] = set()  # of the model being made

    def make_attention(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(stock).bind(*args, **kwargs).arguments
        extra = arguments.pop("extra_impl_args", {})
        self.unserved = _attention.unserved_arguments(arguments | extra)
        try:
            stock(*args, **kwargs)
        finally:
            self.unserved = []

    def choose_attention(
        self, stock: Callable[..., Any], backend: Any, attn_selector_config: Any, **options: Any
    ) -> Any:
        ours = TilefishMLABackend if attn_selector_config.use_mla else _attention.TilefishBackend
        if backend not in (None, AttentionBackendEnum.CUSTOM):
            reason: str | None = f"the back end is set to {backend.name}"
        else:
            backend, reason = None, _attention.refusal(ours, attn_selector_config)
            reason = reason or ", ".join(self.unserved) or _device_refusal()
        if reason is None:
            return ours
        self.attention_refusals.add(reason)
        return stock(backend=backend, attn_selector_config=attn_selector_config, **options)

    def choose_method(
        self, read: Reader, stock: Callable[..., Any], config: Any, layer: Any, prefix: str
    ) -> Any:
        theirs = partial(stock, config, layer, prefix)
        # A subclass of a config has a storage of its own.
        if type(config) not in READERS or not isinstance(layer, LinearBase | RoutedExperts):
            return theirs()
        try:
            found = read(config, layer, prefix, theirs)
        except NotImplementedError as error:
            found = str(error)
        if isinstance(found, Storage):
            refusal = _linear.refusal if isinstance(layer, LinearBase) else _experts.refusal
            found = _weights_refusal(layer, found) or refusal(layer, found) or found
        if isinstance(found, Storage):
            return self._method(layer, prefix, found)
        if found:
            layer.tilefish_refusal = found
        return theirs()

    def _method(self, layer: Any, prefix: str, storage: Storage) -> Any:
        precision = self.settings.precision
        if isinstance(layer, LinearBase):
            # MLA reads this one's weights by multiplying an identity, which must not round them.
            exact = prefix.endswith("kv_b_proj")
            return _linear.TilefishLinearMethod(storage, "exact" if exact else precision)
        if storage.dialect.method == "modelopt":
            return _experts.TilefishModelOptExpertsMethod(layer.moe_config, storage, precision)
        return _experts.TilefishExpertsMethod(layer.moe_config, storage, precision)

    def finish_model(self, stock: Callable[..., None], model: Any, *args: Any) -> None:
        stock(model, *args)
        for module in list(model.modules()):
            _linear.fuse_gate(module)
        line = summary(model, self.settings, self.attention_refusals)
        _logger.info_once("%s", line, scope="global")
        self.attention_refusals = set()


def install(settings: Settings) -> None:
    plugin = _Plugin(settings)
    # These variables key vLLM's cache of compiled graphs, which must not serve another setting's.
    key = f"{tilefish.__version__} {settings}"
    for name in ("TILEFISH_VLLM", "TILEFISH_VLLM_PRECISION"):
        envs.environment_variables[name] = lambda: key
    _wrap(loading, "finalize_model_weights", plugin.finish_model)
    if settings.attention:
        register_backend(AttentionBackendEnum.CUSTOM, f"{_attention.__name__}.TilefishBackend")
        _wrap(Attention, "__init__", plugin.make_attention)
        _wrap(selector, "_cached_get_attn_backend", plugin.choose_attention)
    if settings.weights:
        for config, read in READERS.items():
            _wrap(config, "get_quant_method", partial(plugin.choose_method, read))
