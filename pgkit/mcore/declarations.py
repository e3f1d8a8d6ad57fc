"""How Megatron's modules declare their state, and what they leave out of a user's additions.

tests/checkpoint/test_own_parameters.py fails when Megatron no longer leaves it out.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.moe_layer import BaseMoELayer
from megatron.core.transformer.transformer_block import TransformerBlock
from megatron.core.transformer.utils import (
    make_sharded_tensors_for_checkpoint,
    sharded_state_dict_default,
)
from torch.distributed import ProcessGroup

from pgkit.mcore.dist_checkpoint import is_engine_module

_METHOD = "sharded_state_dict"


def declared_state(
    root: torch.nn.Module, metadata: Mapping[str, Any], tp_group: ProcessGroup
) -> dict[str, Any]:
    """The sharded state dict of any module. Call it inside `activate()`.

    `tp_group` is only for a module that has none of its own, as experts do.
    """
    with contextlib.ExitStack() as undo:

        def lend(module: torch.nn.Module, group: ProcessGroup) -> None:
            stock = getattr(module, _METHOD, None)
            vars(module)[_METHOD] = functools.partial(_declare_all, module, stock, group)
            undo.callback(vars(module).pop, _METHOD)

        for module in root.modules():
            if isinstance(module, MLP | TransformerBlock) and _METHOD not in vars(module):
                # Both pass over their own parameters. On a plain child the MLP fails or, in later
                # versions, forgets its TP group, so that every rank claims to be the main replica.
                group = getattr(module, "tp_group", None) or tp_group
                if list(module.parameters(recurse=False)):
                    lend(module, group)
                for child in module.children() if isinstance(module, MLP) else ():
                    if not hasattr(child, _METHOD):
                        lend(child, group)
        return dict(sharded_state_dict_default(root, metadata=dict(metadata), tp_group=tp_group))


def _declare_all(
    module: torch.nn.Module,
    stock: Any,
    tp_group: ProcessGroup,
    prefix: str = "",
    sharded_offsets: Any = (),
    metadata: Any = None,
) -> dict[str, Any]:
    own: dict[str, Any]
    if stock is None:
        declared, own = {}, module.state_dict(keep_vars=True)
    else:
        declared = stock(prefix, sharded_offsets, metadata)
        named = module.named_parameters(recurse=False)
        own = {name: parameter for name, parameter in named if prefix + name not in declared}
    groups = {"tp_group": tp_group, "dp_cp_group": metadata["dp_cp_group"]}
    added = make_sharded_tensors_for_checkpoint(own, prefix, {}, sharded_offsets, **groups)
    return {**declared, **added}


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
        by_user |= not extended and not source.startswith("megatron.")
        holds_experts = hasattr(module, "num_local_experts") or hasattr(module, "num_gemms")
        in_experts |= extended and holds_experts and not isinstance(module, BaseMoELayer)
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        marks = getattr(tensor, "__dict__", {})
        if marks.get("tensor_model_parallel") or not marks.get("allreduce", True):
            group = getattr(module, "tp_group", None)
            unsplit = is_engine_module(module) and getattr(module, "tp_size", 1) == 1
            group = group if isinstance(group, ProcessGroup) else None
            yield id(tensor), Home(prefix + name, group, not unsplit, in_experts, by_user)
    for name, child in module.named_children():
        yield from _homes(child, f"{prefix}{name}.", in_experts, by_user)
