"""Give a program's modules and parameters the names and places that they have on every layout."""

import contextlib
import functools
import gc
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import attrs
import torch
from megatron.core.transformer.utils import (
    make_sharded_tensors_for_checkpoint,
    sharded_state_dict_default,
)
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module

from pgkit.check.records import MODEL_ROLES, Portion
from pgkit.check.verdict import IncomparableError
from pgkit.collections import ProcessGroupCollection
from pgkit.collections.activation import active_collection
from pgkit.tensors.box import Box
from pgkit.tensors.fsdp import require_undistributed
from pgkit.tensors.marks import as_marked
from pgkit.tensors.model import shards_in
from pgkit.tensors.shard import Shard
from pgkit.upstream.megatron.declarations import declared_state, homes_of_marked

_ROLES = (*MODEL_ROLES, "dp", "dp_cp", "expt_dp")


@attrs.frozen(eq=False)
class Held:
    """A parameter or a persistent buffer, with its number on this rank."""

    number: int
    model: str
    path: str
    tensor: Tensor
    parts: list[Portion]

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.tensor, torch.nn.Parameter)

    @property
    def is_updated(self) -> bool:
        """A router's bias is a buffer, which each step moves by the tokens of all ranks."""
        return self.tensor.requires_grad or self.path.endswith("router.expert_bias")


def flat(tensor: Tensor) -> Tensor:
    """A view of a dense tensor's elements, in the order of its memory."""
    return tensor.detach().as_strided((tensor.numel(),), (1,))


def view_of(elements: Tensor, part: Portion) -> Tensor:
    """A part, out of all the elements of its parameter or of a tensor like it."""
    start = int(elements.storage_offset()) + part.offset
    return elements.as_strided(part.box.shape, part.stride, start)


def _children(module: Module) -> dict[str, Module]:
    """A list's layers are numbered through the whole pipeline."""
    children = dict(module.named_children())
    numbers = [getattr(child, "layer_number", None) for child in children.values()]
    layers = {str(number - 1) for number in numbers if isinstance(number, int)}
    if len(layers) == len(children) and all(map(str.isdigit, children)):
        return {str(child.layer_number - 1): child for child in children.values()}  # type: ignore[operator]
    return children


def named_modules(module: Module, path: str = "") -> Iterator[tuple[str, Module]]:
    yield path, module
    for name, child in _children(module).items():
        yield from named_modules(child, f"{path}.{name}" if path else name)


def is_in_experts(path: str) -> bool:
    return "experts" in path.split(".")


def groups_of(model: Module) -> dict[str, ProcessGroup]:
    """By role: from the model's own collection, else the active one, else a layer's TP group."""
    dense = [module for path, module in named_modules(model) if not is_in_experts(path)]
    sources = [*(getattr(module, "pg_collection", None) for module in dense), active_collection()]
    held = [getattr(source, "__dict__", {}) for source in sources]
    held += [{"tp": getattr(module, "tp_group", None)} for module in dense]
    found: dict[str, ProcessGroup] = {}
    for groups in reversed(held):
        found |= {r: groups[r] for r in _ROLES if isinstance(groups.get(r), ProcessGroup)}
    return found


def tensors_of(
    model: Module, label: str, groups: dict[str, ProcessGroup]
) -> Iterator[tuple[str, Tensor, list[Portion]]]:
    """The path and the parts of each parameter and persistent buffer."""
    require_undistributed(model)
    declared: dict[int, list[Shard]] = {}
    for shard in _declared_shards(model, groups) if "tp" in groups else ():
        declared.setdefault(id(shard.owner), []).append(shard)
    homes, saved = homes_of_marked(model), set(map(id, model.state_dict(keep_vars=True).values()))
    roles: Any = SimpleNamespace(**{"expt_dp": groups.get("ep")} | groups)
    for prefix, module in named_modules(model):
        buffers = [each for each in module.named_buffers(prefix, False) if id(each[1]) in saved]
        for path, tensor in (*module.named_parameters(prefix, False), *buffers):
            require_wide(tensor, path)
            shards = declared.get(id(tensor)) or [_whole(path, tensor)]
            marked = (
                part for each in shards for part in as_marked(each, homes.get(id(tensor)), roles)
            )
            yield path, tensor, list(dict.fromkeys(_part(label, shard) for shard in marked))


def loose_tensors(
    loose: list[Tensor], start: int, label: str, groups: dict[str, ProcessGroup]
) -> Iterator[tuple[str, Tensor, list[Portion]]]:
    """The same for parameters of no module that is called. They are matched by their order."""
    holder = Module()
    vars(holder)["_parameters"] = {f"loose {n}": each for n, each in enumerate(loose, start)}
    names = {
        id(value): name
        for found in gc.get_referrers(*loose)
        if isinstance(found, dict) and found is not vars(holder)["_parameters"]
        for name, value in found.items()
        if isinstance(name, str)
    }
    for _, tensor, parts in tensors_of(holder, label, groups):
        yield names.get(id(tensor), f"a parameter of shape {list(tensor.shape)}"), tensor, parts


def require_wide(tensor: Tensor, name: str) -> None:
    if tensor.is_floating_point() and tensor.element_size() < 4:
        raise IncomparableError(
            f"{name} is in {tensor.dtype}, whose rounding would hide a fault. Have the program "
            "take its dtype from Megatron's config, or give it fp32."
        )


def _whole(path: str, tensor: Tensor) -> Shard:
    shape = tuple(tensor.shape)
    return Shard(path, shape, Box.whole(shape), 0, tensor.detach(), tensor, (0, 0, 0), False)


def _part(label: str, shard: Shard) -> Portion:
    whole, box, view = shard.unstacked()
    key = label, shard.key, shard.box.offset[: shard.stacked_axes]
    offset = int(view.storage_offset() - shard.owner.storage_offset())
    return Portion(key, whole, box, view.stride(), offset)


def _declared_shards(model: Module, groups: dict[str, ProcessGroup]) -> list[Shard]:
    """Megatron stops at a plain container, so each is lent a method that goes on to its layers."""
    tp, own = groups["tp"], getattr(model, "pg_collection", None)
    with contextlib.ExitStack() as undo:
        if isinstance(own, ProcessGroupCollection):
            undo.enter_context(own.activate())
        elif active_collection() is None:  # some layers read the global groups to declare
            undo.enter_context(ProcessGroupCollection(**groups).activate())  # type: ignore[arg-type]
        for module in model.modules():
            if not hasattr(module, "sharded_state_dict") and any(True for _ in module.children()):
                vars(module)["sharded_state_dict"] = functools.partial(_declare, module, tp)
                undo.callback(vars(module).pop, "sharded_state_dict")
        metadata = {"dp_cp_group": groups.get("dp_cp", tp)}  # it only numbers the replicas
        return list(shards_in(declared_state(model, metadata, tp).state))


def _declare(
    module: Module,
    tp: ProcessGroup,
    prefix: str = "",
    sharded_offsets: object = (),
    metadata: Any = None,
) -> dict[str, object]:
    own = {name: t for name, t in module.state_dict(keep_vars=True).items() if "." not in name}
    groups = {"tp_group": tp, "dp_cp_group": metadata["dp_cp_group"]}
    state = dict(make_sharded_tensors_for_checkpoint(own, prefix, {}, sharded_offsets, **groups))
    for name, child in _children(module).items():
        place = (f"{prefix}{name}.", sharded_offsets, metadata)
        state |= sharded_state_dict_default(child, *place, tp_group=tp)
    return state
