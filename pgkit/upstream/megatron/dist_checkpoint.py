"""What is private, or differs by version, in Megatron's and torch's checkpoint formats.

tests/checkpoint/test_stock.py holds each of these to the real thing.
"""

from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch.distributed.checkpoint import metadata, planner

from pgkit.upstream.megatron.versions import is_from_transformer_engine
from pgkit.upstream.patches import Patch, Scope, find

_FORMAT = Patch(
    "checkpoint_format",
    "glue",
    Scope.CALL,
    "Replaces nothing, and writes the private classes that every reader expects in `.metadata`.",
    uses=(
        "torch.distributed.checkpoint.filesystem:_StorageInfo",
        "torch.distributed.checkpoint.metadata:_MEM_FORMAT_ENCODING",
        "torch.serialization:_get_layout",
    ),
)

# Megatron 0.16 keeps unsharded values in a file, and 0.21 in an item. Both read the file.
COMMON_FILE = "common.pt"
COMMON_ITEM = "common_state/shard_0_1"

# All that a pickled `.metadata` needs, beside dtypes and paths. They only hold data.
METADATA_GLOBALS: tuple[Any, ...] = (
    *(getattr(metadata, name) for name in metadata.__all__),
    *(find(path) for path in _FORMAT.uses if path not in _FORMAT.missing),
    planner.SavePlan,
    planner.WriteItem,
    planner.WriteItemType,
    planner.TensorWriteData,
    planner.BytesIOWriteData,
    torch.Size,
)


def storage_info(file: str, offset: int, length: int) -> object:
    """Where an item lies in the files."""
    _FORMAT.require()
    return find("torch.distributed.checkpoint.filesystem:_StorageInfo")(file, offset, length)


def is_engine_module(module: object) -> bool:
    """Whether it is Transformer Engine's, whose `_extra_state` holds only FP8 scaling history."""
    return any(map(is_from_transformer_engine, type(module).__mro__))


def ignores_extra_state(module: object) -> bool:
    """Megatron's torch linears declare an `_extra_state` only to match Transformer Engine's."""
    setter = getattr(type(module), "set_extra_state", None)
    return setter in (ColumnParallelLinear.set_extra_state, RowParallelLinear.set_extra_state)
