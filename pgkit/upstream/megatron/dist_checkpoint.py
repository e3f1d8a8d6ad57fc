"""What is private, or differs by version, in Megatron's and torch's checkpoint formats.

tests/checkpoint/test_stock.py holds each of these to the real thing.
"""

from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch.distributed.checkpoint import filesystem, metadata, planner

# Where an item lies in the files. Every reader expects this class in `.metadata`.
StorageInfo = filesystem._StorageInfo

# Megatron 0.16 keeps unsharded values in a file, and 0.21 in an item. Both read the file.
COMMON_FILE = "common.pt"
COMMON_ITEM = "common_state/shard_0_1"

# All that a pickled `.metadata` needs, beside dtypes and paths. They only hold data.
METADATA_GLOBALS: tuple[Any, ...] = (
    *(getattr(metadata, name) for name in metadata.__all__),
    metadata._MEM_FORMAT_ENCODING,
    StorageInfo,
    planner.SavePlan,
    planner.WriteItem,
    planner.WriteItemType,
    planner.TensorWriteData,
    planner.BytesIOWriteData,
    torch.Size,
    torch.serialization._get_layout,
)


def is_engine_module(module: object) -> bool:
    """Whether it is Transformer Engine's, whose `_extra_state` holds only FP8 scaling history."""
    return any(kind.__module__.startswith("transformer_engine.") for kind in type(module).__mro__)


def ignores_extra_state(module: object) -> bool:
    """Megatron's torch linears declare an `_extra_state` only to match Transformer Engine's."""
    setter = getattr(type(module), "set_extra_state", None)
    return setter in (ColumnParallelLinear.set_extra_state, RowParallelLinear.set_extra_state)
