"""One side of a `Resharder`, as this rank sees it."""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import attrs
import torch.distributed as dist
from torch import Tensor

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collection import members_of, state_of
from pgkit.collections.members import Members
from pgkit.collections.resolve import resolve_collection
from pgkit.errors import ConfigError
from pgkit.layout import Layout
from pgkit.layout.ranks import describe_ranks
from pgkit.models.lora import lora_of
from pgkit.models.parts import Parts, is_encoder
from pgkit.models.record import state_tensors
from pgkit.protocols import Chunk, Model
from pgkit.tensors.places import Places
from pgkit.tensors.shard import Shard
from pgkit.tensors.view import ModelView
from pgkit.upstream.megatron.padding import real_vocabulary
from pgkit.upstream.megatron.wrappers import chunks_of, unwrap

MAKE, RUN = "make a Resharder", "run a Resharder"
TIED, LORA = "share_embeddings_and_output_weights", "lora"
# Two models that differ in these may have weights of the same names and shapes, and other meanings.
_SETTINGS = (
    "num_layers",
    "num_attention_heads",
    "num_query_groups",
    "layernorm_zero_centered_gamma",
)


@attrs.define
class Side:
    """All but `name` and `layout` are `None` on a rank that is not on this side."""

    name: str
    layout: Layout
    model: Model | None
    groups: ProcessGroupCollection | None
    places: Places | None = None
    optimizer: Any = None
    parts: Parts | None = None

    @classmethod
    def of(
        cls, name: str, model: Model | Parts | None, given: ProcessGroupCollection | Layout | None
    ) -> "Side":
        """Raises only if the side's ranks cannot be known. Other faults wait until all have met."""
        if isinstance(model, Parts):
            layout = Layout(ranks=model.members.ranks)
            if not (isinstance(given, Layout) and set(given.ranks) == set(layout.ranks)):
                model.require_own_groups(given)
            return cls(name, layout, model.chunks, model.own[0].collection, parts=model)
        if isinstance(given, Layout):
            return cls(name, given, model, None)
        if given is None and model is None:
            raise ConfigError(
                f"{name}_model and {name}= are both None. A rank that is not on the {name} side "
                f"passes that side's Layout as {name}=."
            )
        groups = resolve_collection(given, model if given is None else None)
        return cls(name, groups.layout, model, groups)

    def members(self) -> Members | None:
        """All of this side's ranks, if this is one and their groups are open."""
        if self.groups is None or state_of(self.groups, closed_ok=True).closed:
            return None
        return self.parts.members if self.parts else members_of(self.groups)

    def take_optimizer(self, optimizer: object) -> None:
        if (optimizer is None) != (self.model is None):
            raise ConfigError(
                f"In optimizers=, pass the {self.name}'s optimizer on each rank that passes "
                f"{self.name}_model, and None on every other rank."
            )
        self.optimizer = optimizer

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
        self.groups = resolve_collection(self.groups, None if self.parts else self.model)
        if not self.parts and set(self.groups.layout.ranks) != set(self.layout.ranks):
            raise ConfigError(
                f"{self.name}={self.layout!r}, but the model is on {self.groups.layout!r}. "
                "Pass the model's own collection."
            )
        view = ModelView.of(self.model, self.groups)
        # What a witness knows belongs to the run, as an optimizer's state does.
        shards = view.weights() if self.optimizer is None else view.shards()
        self.places = Places(view, shards, self.name, "Resharder")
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
        if self.model is None or is_encoder(self._chunks()[0]):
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
        return self.places.tensors() if self.places else []

    def write(self) -> AbstractContextManager[object]:
        """It refuses a parameter that was added since the plan, which would keep its old values."""
        if self.places is None:
            return nullcontext()
        known = set(self.places.owners()) | state_tensors(self.places.view.chunks)
        for chunk in self._chunks():
            for name, parameter in chunk.named_parameters():
                if parameter.numel() and parameter not in known:
                    raise ConfigError(
                        f"The {self.name} has gained {name} since the plan was made. Make a new "
                        "Resharder."
                    )
        return self.places.view.write(self.optimizer, sets_masters=self.optimizer is not None)

    def _chunks(self) -> list[Chunk]:
        return [] if self.model is None else [unwrap(chunk) for chunk in chunks_of(self.model)]
