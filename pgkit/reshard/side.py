"""One side of a `Resharder`, as this rank sees it."""

from collections import Counter
from collections.abc import Iterator

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collection import state_of
from pgkit.collections.resolve import resolve_collection
from pgkit.errors import ConfigError
from pgkit.layout import Layout
from pgkit.layout.ranks import describe_ranks
from pgkit.models.lora import lora_of
from pgkit.models.record import state_tensors, sync_params
from pgkit.protocols import Chunk, Model
from pgkit.tensors.model import weight_shards
from pgkit.tensors.shard import Shard
from pgkit.upstream.megatron.padding import real_vocabulary
from pgkit.upstream.megatron.wrappers import chunks_of, unwrap

TIED, LORA = "share_embeddings_and_output_weights", "lora"
# Two models that differ in these may have weights of the same names and shapes, and other meanings.
_SETTINGS = (
    "num_layers",
    "num_attention_heads",
    "num_query_groups",
    "layernorm_zero_centered_gamma",
)


@attrs.frozen
class _Place:
    """Where a shard lies in a module's tensor, whose memory an offload or a `.to()` replaces."""

    module: torch.nn.Module
    name: str
    form: tuple[object, ...]
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    key: str

    def view(self) -> Tensor:
        owner: Tensor = getattr(self.module, self.name)
        if _form(owner) != self.form:
            raise ConfigError(
                f"{self.key} had dtype, shape and strides {self.form} when the plan was made, and "
                f"has {_form(owner)} now. Make a new Resharder."
            )
        if owner.numel() and not owner.untyped_storage().data_ptr():
            raise ConfigError(f"{self.key} has no memory. Load or materialise the model first.")
        start = int(owner.storage_offset()) + self.offset
        return owner.detach().as_strided(self.shape, self.stride, start)


@attrs.define
class Side:
    """`model` and `groups` are `None` on a rank that is not on this side."""

    name: str
    layout: Layout
    model: Model | None
    groups: ProcessGroupCollection | None
    _places: list[_Place] = attrs.Factory(list)
    _paths: dict[torch.nn.Module, tuple[int, str]] = attrs.Factory(dict)

    @classmethod
    def of(
        cls, name: str, model: Model | None, given: ProcessGroupCollection | Layout | None
    ) -> "Side":
        """Raises only if the side's ranks cannot be known. Other faults wait until all have met."""
        if isinstance(given, Layout):
            return cls(name, given, model, None)
        if given is None and model is None:
            raise ConfigError(
                f"{name}_model and {name}= are both None. A rank that is not on the {name} side "
                f"passes that side's Layout as {name}=."
            )
        groups = resolve_collection(given, model if given is None else None)
        return cls(name, groups.layout, model, groups)

    def shards(self) -> list[Shard]:
        """This rank's shards. From now on `tensors` finds them wherever they move."""
        member = dist.get_rank() in self.layout.ranks
        if member == (self.model is None):
            raise ConfigError(
                f"The {self.name} is on ranks {describe_ranks(self.layout.ranks)}. Pass "
                f"{self.name}_model on each of them, and None on every other rank."
            )
        if self.model is None:
            return []
        self.groups = resolve_collection(self.groups, self.model)
        if set(self.groups.layout.ranks) != set(self.layout.ranks):
            raise ConfigError(
                f"{self.name}={self.layout!r}, but the model is on {self.groups.layout!r}. "
                "Pass the model's own collection."
            )
        shards = weight_shards(self.model, self.groups)
        homes = {id(tensor): (module, name) for module, name, tensor in self._own_tensors()}
        self._places = [_place(shard, homes) for shard in shards]
        self._paths = self._module_paths()
        return shards

    def check_declared(self, shards: list[Shard]) -> None:
        """Refuse a parameter that the shards do not cover, since it would keep its old values."""
        declared: Counter[int] = Counter()
        for owner, _, box in {(id(shard.owner), shard.key, shard.box) for shard in shards}:
            declared[owner] += box.numel
        no_weights = set() if self.model is None else state_tensors(self.model)
        for chunk in self._chunks():
            for name, parameter in chunk.named_parameters():
                if declared[id(parameter)] < parameter.numel() and parameter not in no_weights:
                    raise ConfigError(
                        f"The {self.name}'s sharded_state_dict() leaves out {name}, so nothing "
                        "says where it lies in the whole model. Declare it there."
                    )

    def settings(self) -> dict[str, str]:
        """What must be the same on both sides, though the shards do not show it."""
        if self.model is None:
            return {}
        chunk = self._chunks()[0]
        config = getattr(chunk, "config", None)
        settings = {name: getattr(config, name, None) for name in _SETTINGS}
        settings[TIED] = getattr(chunk, TIED, None)
        settings["vocab_size"] = real_vocabulary(chunk)
        if lora := lora_of(self.model):
            without_effect = ("lora_dropout", "init_lora_weights", "task_type")
            settings[LORA] = {k: v for k, v in lora.config.items() if v and k not in without_effect}
        return {name: str(value) for name, value in settings.items() if value is not None}

    def tensors(self) -> list[Tensor]:
        """Each shard's tensor, where it is now."""
        if self.groups is not None:
            state_of(self.groups)
        paths = self._module_paths()
        for place in self._places:
            if paths.get(place.module) != self._paths[place.module]:
                raise ConfigError(
                    f"The module that held {place.key} when the plan was made is no longer in the "
                    f"{self.name}, or has another place in it. Make a new Resharder."
                )
        return [place.view() for place in self._places]

    def require_no_new_parameters(self) -> None:
        """The plan would leave one that was added since with its old values."""
        planned = {id(getattr(place.module, place.name)) for place in self._places}
        no_weights = set() if self.model is None else state_tensors(self.model)
        for chunk in self._chunks():
            for name, parameter in chunk.named_parameters():
                if (
                    parameter.numel()
                    and id(parameter) not in planned
                    and parameter not in no_weights
                ):
                    raise ConfigError(
                        f"The {self.name} has gained {name} since the plan was made. Make a new "
                        "Resharder."
                    )

    def finish_step(self) -> None:
        if self.model is not None and self.groups is not None:
            with self.groups.activate():
                sync_params(self.model)

    def _chunks(self) -> list[Chunk]:
        return [] if self.model is None else [unwrap(chunk) for chunk in chunks_of(self.model)]

    def _module_paths(self) -> dict[torch.nn.Module, tuple[int, str]]:
        return {
            module: (number, path)
            for number, chunk in enumerate(self._chunks())
            for path, module in chunk.named_modules()
        }

    def _own_tensors(self) -> Iterator[tuple[torch.nn.Module, str, Tensor]]:
        for module in (module for chunk in self._chunks() for module in chunk.modules()):
            for named in (module.named_parameters, module.named_buffers):
                for name, tensor in named(recurse=False):
                    yield module, name, tensor


def _place(shard: Shard, homes: dict[int, tuple[torch.nn.Module, str]]) -> _Place:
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
