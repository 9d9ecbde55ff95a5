"""Lets vLLM's CUDA wheel run on a CPU, with none of its compiled code. Only the tests load it."""

import os

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum
from vllm.v1.attention.backends.registry import AttentionBackendEnum


def _mla_decode(out, q, cache, scale, table, lengths):
    for i, length in enumerate(lengths.tolist()):
        keys = cache.view(len(cache), -1, q.shape[-1])[table[i]].flatten(0, 1)[:length].float()
        out[i] = (q[i].float() @ keys.T * scale).softmax(-1) @ keys[:, : out.shape[-1]]


_operators = torch.library.Library("_C", "FRAGMENT")
_operators.define("init_cpu_memory_env(int[] nodes) -> ()")
_operators.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
_operators.define(
    "mla_decode_kvcache(Tensor(a!) out, Tensor q, Tensor cache, float scale, Tensor table, "
    "Tensor lengths) -> ()"
)
_operators.impl("mla_decode_kvcache", _mla_decode, "CPU")


class Platform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # x86 would ask for compiled kernels

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Lets a test fork its ranks, which spares each the imports, and compile as on a GPU."""
        mode = vllm_config.compilation_config.mode
        method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        super().check_and_update_config(vllm_config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = method
        vllm_config.compilation_config.mode = mode

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """vLLM's own attention, where Tilefish leaves a layer. Triton interprets it."""
        if attn_selector_config.use_mla:
            return AttentionBackendEnum.CPU_MLA.get_path()
        torch.cuda.get_device_capability = lambda device=None: (9, 0)  # it picks a tile by this
        return AttentionBackendEnum.TRITON_ATTN.get_path()
