"""Find a model's shards again for each run of a plan, wherever their memory has moved."""

from collections.abc import Iterable

import attrs
from torch import Tensor
from torch.nn import Module

from pgkit.errors import ConfigError
from pgkit.models.lora import Merge
from pgkit.tensors.shard import Shard
from pgkit.tensors.view import ModelView
from pgkit.upstream.megatron.wrappers import unwrap


@attrs.frozen
class _Place:
    """Where a shard lies in a module's tensor, whose memory an offload or a `.to()` replaces."""

    module: Module
    name: str
    form: tuple[object, ...]
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    key: str

    def owner(self) -> Tensor:
        owner: Tensor = getattr(self.module, self.name)
        return owner


class Places:
    """Where `shards` lie in a model. The shards themselves would keep offloaded memory alive.

    Args:
        model_name: What errors call the model.
        plan_name: The class that errors tell the user to make anew.
    """

    def __init__(
        self, view: ModelView, shards: Iterable[Shard], model_name: str, plan_name: str
    ) -> None:
        self.view, self._model_name, self._remedy = view, model_name, f"Make a new {plan_name}."
        self._paths = self._module_paths()
        homes = {
            id(tensor): (module, name)
            for module in self._paths
            for listing in (Module.named_parameters, Module.named_buffers)
            for name, tensor in listing(module, recurse=False)
        }
        self._places = [_place(shard, homes) for shard in shards]

    def owners(self) -> list[Tensor]:
        """Each shard's parameter or buffer."""
        return [place.owner() for place in self._places]

    def tensors(self) -> list[Tensor]:
        """Each shard's tensor, where it is now. It refuses a model that has changed its form."""
        paths = self._module_paths()
        return [self._tensor(place, paths) for place in self._places]

    def read(self, *, merge: bool = True) -> dict[int, Merge]:
        """As `ModelView.read`, with each merge under the number of a shard that needs it."""
        merges = self.view.read(None if merge else ())
        owners = self.owners() if merges else []
        return {number: merges[owner] for number, owner in enumerate(owners) if owner in merges}

    def _tensor(self, place: _Place, paths: dict[Module, tuple[int, str]]) -> Tensor:
        if paths.get(place.module) != self._paths[place.module]:
            raise ConfigError(
                f"The module that held {place.key} when the plan was made is no longer in the "
                f"{self._model_name}, or has another place in it. {self._remedy}"
            )
        owner = place.owner()
        if _form(owner) != place.form:
            raise ConfigError(
                f"{place.key} had dtype, shape and strides {place.form} when the plan was made, "
                f"and has {_form(owner)} now. {self._remedy}"
            )
        if owner.numel() and not owner.untyped_storage().data_ptr():
            raise ConfigError(f"{place.key} has no memory. Load or materialise the model first.")
        start = int(owner.storage_offset()) + place.offset
        return owner.detach().as_strided(place.shape, place.stride, start)

    def _module_paths(self) -> dict[Module, tuple[int, str]]:
        return {
            module: (number, path)
            for number, chunk in enumerate(self.view.chunks)
            for path, module in unwrap(chunk).named_modules()
        }


def _place(shard: Shard, homes: dict[int, tuple[Module, str]]) -> _Place:
    owner, view = shard.owner, shard.tensor
    if id(owner) not in homes or type(owner.data) is not Tensor:
        raise ConfigError(
            f"{shard.key} is not a plain parameter or buffer of the model, so it cannot be read or "
            "written in place. Keep weights unquantised, and list them in sharded_state_dict()."
        )
    offset = int(view.storage_offset() - owner.storage_offset())
    return _Place(*homes[id(owner)], _form(owner), view.shape, view.stride(), offset, shard.key)


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tuple(tensor.shape), tensor.stride()
