"""Tilefish as a plug-in of vLLM, which finds `register` through an entry point.

TILEFISH_VLLM=all vllm serve MODEL
"""

from functools import cache

from ._settings import Settings, check_version, read_settings

__all__ = ["register"]


def register() -> None:
    """Runs in each of vLLM's processes. Without TILEFISH_VLLM it does nothing."""
    if (settings := read_settings()) is not None:
        _install(settings)


@cache
def _install(settings: Settings) -> None:
    import vllm

    check_version(vllm.__version__)
    from . import _hooks

    _hooks.install(settings)
