"""A model of several parts, each on the collection of its module."""

from collections.abc import Mapping
from typing import Any

import attrs
import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

from pgkit.collections.collection import ProcessGroupCollection, members_of
from pgkit.collections.members import Members
from pgkit.collections.modules import ModuleGroups, module_state_of
from pgkit.errors import ConfigError
from pgkit.layout import Layout
from pgkit.protocols import Chunk, SeveralParts
from pgkit.upstream.megatron.wrappers import unwrap

LANGUAGE = "language"
Groups = ModuleGroups | ProcessGroupCollection


@attrs.define(eq=False)
class ModelPart:
    """On a rank that is not in `layout`, it has no `groups` and no `chunks`."""

    name: str
    layout: Layout
    groups: ProcessGroupCollection | None
    chunks: list[Chunk]

    @property
    def collection(self) -> ProcessGroupCollection:
        assert self.groups is not None
        return self.groups


class Parts(SeveralParts):
    """What every feature may know of a `MultimodalModel`.

    Attributes:
        groups: What it was made on.
        parts: By name, with the language model first. Every rank has every name.
        notes: For the code that built it.
    """

    def __init__(self, groups: Groups, parts: Mapping[str, ModelPart]) -> None:
        self.groups, self.parts = groups, dict(parts)
        self.notes: dict[str, Any] = {}

    @property
    def members(self) -> Members:
        """The ranks of any part."""
        return members_of_all(self.groups)

    @property
    def own(self) -> list[ModelPart]:
        """The parts that this rank is in. There is at least one."""
        return [part for part in self.parts.values() if part.groups is not None]

    @property
    def chunks(self) -> list[Chunk]:
        """All of this rank's. A `ModelView` of them on its first part's collection shows them all,
        since an encoder says by itself where its tensors lie."""
        return [chunk for part in self.own for chunk in part.chunks]

    def require_own_groups(self, given: object) -> None:
        if given is not None and given is not self.groups:
            raise ConfigError(
                f"groups={given!r} is not what this MultimodalModel was made on. Leave it out."
            )


def members_of_all(groups: Groups) -> Members:
    if isinstance(groups, ModuleGroups):
        return module_state_of(groups).members
    return members_of(groups)


class EncoderChunk(torch.nn.Module):
    """Gives any module what Megatron's DDP and checkpoints ask for. Every rank has it whole."""

    def __init__(self, name: str, module: torch.nn.Module, groups: ProcessGroupCollection) -> None:
        super().__init__()
        self.encoders = torch.nn.ModuleDict({name: module})
        self.pg_collection = groups
        dtypes = {parameter.dtype for parameter in module.parameters()}
        dtype = next((d for d in (torch.float16, torch.bfloat16) if d in dtypes), torch.float32)
        self.config = TransformerConfig(
            num_layers=1,
            hidden_size=1,
            num_attention_heads=1,
            params_dtype=dtype,
            fp16=dtype == torch.float16,
            bf16=dtype == torch.bfloat16,
            calculate_per_token_loss=True,  # so that DDP sums the replicas' gradients
        )

    def sharded_state_dict(self, prefix: str = "", *args: object, **kwargs: object) -> Any:
        state, groups = self.state_dict(keep_vars=True), self.pg_collection
        return make_sharded_tensors_for_checkpoint(
            state, prefix, {}, (), tp_group=groups.tp, dp_cp_group=groups.dp_cp
        )


def is_encoder(chunk: torch.nn.Module) -> bool:
    return isinstance(unwrap(chunk), EncoderChunk)
