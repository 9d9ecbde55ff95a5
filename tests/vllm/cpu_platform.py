"""Lets vLLM's CUDA wheel run on a CPU, with none of its compiled code. Only the tests load it."""

import os

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum
from vllm.v1.attention.backends.registry import AttentionBackendEnum

_operators = torch.library.Library("_C", "FRAGMENT")
_operators.define("init_cpu_memory_env(int[] nodes) -> ()")
_operators.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")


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
        torch.cuda.get_device_capability = lambda device=None: (9, 0)  # it picks a tile by this
        return AttentionBackendEnum.TRITON_ATTN.get_path()
