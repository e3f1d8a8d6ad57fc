"""How Megatron's modules declare their state, and what they leave out of a user's additions.

tests/checkpoint/test_own_parameters.py fails when Megatron no longer leaves it out.
"""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.experts import SequentialMLP, TEGroupedMLP
from megatron.core.transformer.moe.moe_layer import BaseMoELayer
from megatron.core.transformer.transformer_block import TransformerBlock
from megatron.core.transformer.utils import (
    make_sharded_tensors_for_checkpoint,
    sharded_state_dict_default,
)
from torch.distributed import ProcessGroup

from pgkit.upstream.megatron.dist_checkpoint import is_engine_module

_METHOD = "sharded_state_dict"
_EXPERTS = (SequentialMLP, TEGroupedMLP)
_EXPERT_PARTS = ("local_experts", "linear_fc1", "linear_fc2")
_IN_EXPERTS = re.compile(rf"\bexperts\.({'|'.join(_EXPERT_PARTS)})\.")


@attrs.frozen(eq=False)
class Declared:
    """A sharded state dict.

    Attributes:
        added: By `id`, the entries for what Megatron leaves out.
        stages: By `id`, for an entry that every pipeline stage may have, this one's, from 1.
    """

    state: dict[str, object] = attrs.Factory(dict)
    added: dict[int, Any] = attrs.Factory(dict)
    stages: dict[int, int] = attrs.Factory(dict)


def declared_state(
    root: torch.nn.Module, metadata: Mapping[str, object], tp_group: ProcessGroup
) -> Declared:
    """The sharded state dict of any module. Call it inside `activate()`.

    `tp_group` is only for a module that has none of its own, as experts do.
    """
    found = Declared()
    with contextlib.ExitStack() as undo:

        def lend(module: torch.nn.Module, group: ProcessGroup) -> None:
            stock = getattr(module, _METHOD, None)
            vars(module)[_METHOD] = functools.partial(_declare_all, found, module, stock, group)
            undo.callback(vars(module).pop, _METHOD)

        for module in root.modules():
            if isinstance(module, (MLP, TransformerBlock, *_EXPERTS)) and _METHOD not in vars(
                module
            ):
                # All pass over their own tensors. On a plain child the MLP fails or, in later
                # versions, forgets its TP group, so that every rank claims to be the main replica.
                own = None if isinstance(module, _EXPERTS) else getattr(module, "tp_group", None)
                if _passed_over(module):
                    lend(module, own or tp_group)
                for child in module.children() if isinstance(module, MLP) else ():
                    if not hasattr(child, _METHOD):
                        lend(child, own or tp_group)
        state = sharded_state_dict_default(root, metadata=dict(metadata), tp_group=tp_group)
    return attrs.evolve(found, state=dict(state))


def _passed_over(module: torch.nn.Module) -> dict[str, object]:
    """Its own parameters and persistent buffers. `SequentialMLP` also skips children."""
    own = {**module._parameters, **module._buffers}
    if isinstance(module, SequentialMLP):
        own |= {name: child for name, child in module.named_children() if name not in _EXPERT_PARTS}
    transient = module._non_persistent_buffers_set
    return {name: v for name, v in own.items() if v is not None and name not in transient}


def _declare_all(
    found: Declared,
    module: Any,
    stock: Any,
    tp_group: ProcessGroup,
    prefix: str = "",
    sharded_offsets: object = (),
    metadata: Any = None,
) -> dict[str, object]:
    def declare(name: str, part: Any) -> dict[str, object]:
        if isinstance(part, torch.nn.Module) and part is not module:
            place = (f"{prefix}{name}.", sharded_offsets, metadata)
            return dict(sharded_state_dict_default(part, *place, tp_group=tp_group))
        own = module.state_dict(keep_vars=True) if part is module else {name: part}
        groups = {"tp_group": tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        return dict(make_sharded_tensors_for_checkpoint(own, prefix, {}, sharded_offsets, **groups))

    if stock is None:
        return declare("", module)
    declared = dict(stock(prefix, sharded_offsets, metadata))
    held = {id(entry.data) for entry in declared.values() if hasattr(entry, "key")}
    for name, part in _passed_over(module).items():
        for key, entry in declare(name, part).items() if id(part) not in held else ():
            if declared.setdefault(key, entry) is entry:
                found.added[id(entry)] = entry
                if isinstance(module, TransformerBlock):
                    pp = module.pg_collection.pp
                    found.stages[id(entry)] = 1 + pp.rank() + pp.size() * (module.vp_stage or 0)
    return declared


@attrs.frozen
class Home:
    """What the modules around a tensor say about it.

    Attributes:
        name: As in `named_parameters`.
        tp_group: That of the module that holds it, if it has one.
        marks_hold: False in Transformer Engine's unsplit layers, which mark their weights as split.
        among_experts: Whether Megatron's experts hold it, and so give it an expert's place.
        declared_by_user: Whether a user's own `sharded_state_dict` may have given it one.
    """

    name: str
    tp_group: ProcessGroup | None
    marks_hold: bool
    among_experts: bool
    declared_by_user: bool


def home_in_dict(name: object, entry: object) -> Home | None:
    """What an entry's name says, when a model's sharded state dict comes without the model."""
    replica = getattr(entry, "replica_id", None)
    if not (isinstance(name, str) and isinstance(replica, tuple) and len(replica) == 3):
        return None  # Megatron did not declare it
    return Home(name, None, True, bool(_IN_EXPERTS.search(name)), True)


def homes_of_marked(root: torch.nn.Module) -> dict[int, Home]:
    """For each parameter or buffer that is marked as split or as an expert's, by its `id`."""
    return dict(_homes(root, "", False, False))


def _homes(
    module: torch.nn.Module, prefix: str, in_experts: bool, by_user: bool
) -> Iterator[tuple[int, Home]]:
    if method := getattr(type(module), _METHOD, None):
        source = getattr(method, "__module__", "")
        extended = any(
            base.__module__.startswith("megatron.") and base is not MegatronModule
            for base in type(module).__mro__
        )
        by_user |= not source.startswith("megatron.")
        holds_experts = hasattr(module, "num_local_experts") or hasattr(module, "num_gemms")
        only_around = isinstance(module, (BaseMoELayer, *_EXPERTS))
        in_experts |= extended and holds_experts and not only_around
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        marks = getattr(tensor, "__dict__", {})
        if marks.get("tensor_model_parallel") or not marks.get("allreduce", True):
            group = getattr(module, "tp_group", None)
            unsplit = is_engine_module(module) and getattr(module, "tp_size", 1) == 1
            group = group if isinstance(group, ProcessGroup) else None
            yield id(tensor), Home(prefix + name, group, not unsplit, in_experts, by_user)
    for name, child in module.named_children():
        is_experts = isinstance(module, _EXPERTS) and name in _EXPERT_PARTS
        yield from _homes(child, f"{prefix}{name}.", in_experts or is_experts, by_user)
