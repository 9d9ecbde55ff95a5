"""A base for modules whose stored tensors are not the ones that they compute with."""

from typing import Any

from torch import Tensor, nn

from .._torch import require


class Stored(nn.Module):
    """Adds the tensors of `_export` to `state_dict`, and hands them to `_import` on loading."""

    def _stored_names(self, prefix: str) -> tuple[str, ...]:
        raise NotImplementedError

    def _foreign_names(self, prefix: str) -> tuple[str, ...]:
        """Tensors whose presence gives the stored ones another meaning."""
        return ()

    def _export(self) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def _import(self, prefix: str, tensors: list[Tensor], assign: bool) -> None:
        """Raises ValueError, and changes nothing, if the tensors do not fit."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update(zip(self._stored_names(prefix), self._export(), strict=True))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        names = self._stored_names(prefix)
        missing = [name for name in names if name not in state_dict]
        missing_keys += missing
        if foreign := [name for name in self._foreign_names(prefix) if name in state_dict]:
            error_msgs.append(f"{foreign[0]} belongs to another scheme; expected only {names}")
        elif not missing:
            assign = local_metadata.get("assign_to_params_buffers", False)
            try:
                tensors = [require(name, state_dict[name], Tensor).detach() for name in names]
                self._import(prefix, tensors, assign)
            except (TypeError, ValueError) as error:
                error_msgs.append(str(error))
        elif len(missing) < len(names):
            # Even with strict=False: the tensors mean nothing without each other.
            error_msgs.append(f"{missing[0]} is missing; expected all of {names} or none")
        rest = {name: x for name, x in state_dict.items() if name not in names}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
