"""LoRA on Megatron's layers.

Every TP rank holds both of an adapter's matrices whole, in PEFT's shapes, and uses the rows or the
columns that go with its own part of the weight. They are small, and so they do not depend on the
layout, and any part of a merged weight can be worked out where it lies.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

import attrs
import torch
from megatron.core import tensor_parallel
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import linear

from pgkit.arguments import Json
from pgkit.models.heads import ScoreHead, own_head
from pgkit.models.host import same_place
from pgkit.models.record import ModelExtension, extensions_of
from pgkit.protocols import Model
from pgkit.upstream.megatron.wrappers import chunks_of

# In elements. A CPU's block stays in its cache, and a GPU's hides its kernels' launches.
_CPU_BLOCK, _GPU_BLOCK = 1 << 18, 1 << 22


@attrs.frozen(eq=False)
class Lora(ModelExtension):
    """The adapters themselves are modules of the model.

    Attributes:
        config: PEFT's fields, with the names of a text model.
        nested: Whether the adapter is saved under the names of a multimodal model.
        base: A sketch of each of this rank's frozen shards, as they were loaded.
    """

    config: Json
    nested: bool = False
    base: dict[object, Any] = attrs.Factory(dict)

    @property
    def scaling(self) -> Json:
        """The fields that change what an adapter does, though its shapes do not show them."""
        return {name: self.config[name] for name in ("lora_alpha", "use_rslora", "alpha_pattern")}


@attrs.frozen(eq=False)
class Site:
    """Where an adapter acts.

    Attributes:
        attribute: The name of the weight in its module.
        kind: How the weight is split: by its outputs, by its inputs, or not at all.
        rows: Rows of this rank's weight, in order, and for each the row of `lora_B`.
        host_rows: The same on the host, which can look at them without waiting for a GPU.
        first_column: The column of `lora_A` for this rank's first.
        group: The ranks that share the weight.
        of_expert: Whether the token dispatcher does the communication around it.
    """

    attribute: str
    kind: Literal["column", "row", "whole"]
    rows: tuple[Tensor, Tensor]
    host_rows: tuple[Tensor, Tensor]
    first_column: int
    group: ProcessGroup
    sequence_parallel: bool
    of_expert: bool

    def rows_between(self, start: int, stop: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """The part of `rows` for these of the weight, which are counted from `start`."""
        first, last = torch.searchsorted(self.host_rows[0], torch.tensor([start, stop])).tolist()
        own, theirs = self.host_rows if device.type == "cpu" else self.rows
        return own[first:last].to(device) - start, theirs[first:last].to(device)


class Adapter(torch.nn.Module):
    def __init__(self, site: Site, a: Tensor, b: Tensor, scale: float, dropout: float) -> None:
        super().__init__()
        self.site, self.scale, self.enabled = site, scale, True
        self.lora_A, self.lora_B = torch.nn.Parameter(a), torch.nn.Parameter(b)
        self.dropout = torch.nn.Dropout(dropout)

    def attach(self, host: torch.nn.Module, name: str) -> None:
        if not hasattr(host, "lora"):
            host.lora = torch.nn.ModuleDict()
        host.get_submodule("lora").add_module(name, self)
        reduced = getattr(getattr(host, self.site.attribute), "allreduce", True)
        for parameter in self.parameters():
            vars(parameter).update(allreduce=reduced, sequence_parallel=self.site.sequence_parallel)
        if self.site.kind == "whole":  # its module may use the weight in any way
            host.register_forward_pre_hook(self._lend_weight)
            host.register_forward_hook(self._take_weight_back, always_call=True)
        else:
            host.register_forward_hook(self._add, prepend=True)

    def forward(self, inputs: Tensor | None = None) -> Tensor:
        """What it adds to this rank's outputs or, with no inputs, to a whole weight."""
        site, group = self.site, self.site.group
        if inputs is None:
            return self.scale * self.lora_B @ self.lora_A
        a, b = self.lora_A, self.lora_B
        talks = group.size() > 1 and not site.of_expert
        forks = talks and site.kind == "row" and not site.sequence_parallel and self.dropout.p > 0
        with tensor_parallel.get_cuda_rng_tracker().fork() if forks else contextlib.nullcontext():
            inputs = self.dropout(inputs)
        if group.size() > 1 and not site.sequence_parallel:  # or else Megatron sums the gradients
            share = tensor_parallel.copy_to_tensor_model_parallel_region
            a = share(a, group) if site.of_expert or site.kind == "row" else a
            b = share(b, group) if site.of_expert or site.kind == "column" else b
        inner = linear(inputs, a.narrow(1, site.first_column, inputs.size(-1)).type_as(inputs))
        inner = (
            _ACROSS_RANKS[site.kind, site.sequence_parallel](inner, group=group) if talks else inner
        )
        return linear(inner, (self.scale * b[site.rows[1]]).type_as(inputs))

    def _add(self, _host: object, inputs: tuple[Tensor, ...], outputs: Any) -> object:
        if not self.enabled:
            return None
        added = self(inputs[0]).type_as(outputs[0])  # under autocast, a bias widens the output
        return outputs[0].index_add(-1, self.site.rows[0], added), *outputs[1:]

    def _lend_weight(self, host: torch.nn.Module, _inputs: object) -> None:
        if self.enabled:
            weight = getattr(host, self.site.attribute)
            vars(host)[self.site.attribute] = (weight + self()).type_as(weight)

    def _take_weight_back(self, host: torch.nn.Module, *unused: object) -> None:
        vars(host).pop(self.site.attribute, None)


_ACROSS_RANKS = {
    ("column", True): tensor_parallel.gather_from_sequence_parallel_region,
    ("column", False): tensor_parallel.copy_to_tensor_model_parallel_region,
    ("row", True): tensor_parallel.reduce_scatter_to_sequence_parallel_region,
    ("row", False): tensor_parallel.reduce_from_tensor_model_parallel_region,
}


def lora_of(model: Model) -> Lora | None:
    return next((each for each in extensions_of(model) if isinstance(each, Lora)), None)


def adapters_of(model: Model) -> Iterator[tuple[torch.nn.Module, Adapter]]:
    """Each with the module that it acts on."""
    for chunk in chunks_of(model) if lora_of(model) else ():
        for host in chunk.modules():
            held = getattr(host, "lora", None)
            for adapter in held.values() if isinstance(held, torch.nn.ModuleDict) else ():
                if isinstance(adapter, Adapter):
                    yield host, adapter


def adapter_parameters(model: Model) -> set[Tensor]:
    return {parameter for _, adapter in adapters_of(model) for parameter in adapter.parameters()}


@attrs.frozen(eq=False)
class Change:
    """How the value of a module's parameter differs from what its memory holds.

    Attributes:
        stand_in: What takes its place, for a trained head while the adapters are disabled.
    """

    module: torch.nn.Module
    attribute: str
    adapters: list[Adapter] = attrs.Factory(list)
    stand_in: Tensor | None = None

    @property
    def parameter(self) -> Tensor:
        """The module's attribute may be the stand-in, which hides the parameter."""
        return dict(self.module.named_parameters(recurse=False))[self.attribute]


def changes_of(model: Model) -> list[Change]:
    """Those that are in effect at this moment."""
    enabled = defaultdict(list)
    for host, adapter in adapters_of(model):
        if adapter.enabled:
            enabled[host, adapter.site.attribute].append(adapter)
    return [Change(*place, adapters) for place, adapters in enabled.items()] + [
        Change(head, name, stand_in=vars(head)[name])
        for head, name, _ in _head_parameters(model)
        if name in vars(head)
    ]


def keep_base_head(model: Model) -> None:
    """Call it before the head is trained, or loaded from an adapter."""
    for head, name, parameter in _head_parameters(model):
        head.register_buffer(f"base_{name}", parameter.detach().clone(), persistent=False)


@contextlib.contextmanager
def as_base_model(model: Model) -> Iterator[None]:
    """Turn the adapters off, and let a head compute with the weights that it had without them."""
    with contextlib.ExitStack() as undo:
        for _, adapter in adapters_of(model):
            undo.callback(setattr, adapter, "enabled", adapter.enabled)
            adapter.enabled = False
        for head, name, _ in _head_parameters(model):
            if name not in vars(head):  # it hides the parameter, which stays as it is
                vars(head)[name] = head.get_buffer(f"base_{name}")
                undo.callback(vars(head).pop, name)
        yield


def _head_parameters(model: Model) -> Iterator[tuple[torch.nn.Module, str, Tensor]]:
    for head in map(own_head, chunks_of(model) if lora_of(model) else ()):
        if isinstance(head, ScoreHead):
            yield from ((head, *named) for named in head.named_parameters(recurse=False))


def update_of(b: Tensor, a: Tensor, scale: float) -> Tensor:
    """What an adapter adds to a block of a weight, in fp32.

    How a CPU's kernels round depends on the block's shape, and so on the layout. In fp64 that is
    far below fp32's last bit.
    """
    dtype = torch.float64 if a.is_cpu else torch.float32
    with torch.autocast(a.device.type, enabled=False):
        return (b.to(dtype) @ a.to(dtype)).mul_(scale).float()


@attrs.frozen(eq=False)
class Merge:
    """Copies parts of one weight with its `change` applied. `weight` is the parameter's memory."""

    weight: Tensor
    change: Change

    def matrices(self) -> list[Tensor]:
        """Those of the adapters that are merged in."""
        return [matrix for adapter in self.change.adapters for matrix in adapter.parameters()]

    @torch.no_grad()
    def copy(self, target: Tensor, view: Tensor) -> None:
        """`view` is a box of the weight, maybe transposed or with further axes of one element."""
        weight, adapters = self.weight, self.change.adapters
        if self.change.stand_in is not None:
            target.copy_(same_place(view, weight, self.change.stand_in))
            return
        width = weight.size(1)
        row, column = divmod(int(view.storage_offset() - weight.storage_offset()), width)
        target, view = target.squeeze(), view.squeeze()
        while view.dim() < 2:
            target, view = target[None], view[None]
        if view.stride(1) != 1 and view.size(1) > 1:
            target, view = target.T, view.T
        step = max((_CPU_BLOCK if view.is_cpu else _GPU_BLOCK) // view.size(1), 1)
        for start in range(0, len(view), step):
            merged = view[start : start + step].to(torch.float32, copy=True)
            for adapter in adapters:
                first = row + start
                own, theirs = adapter.site.rows_between(first, first + len(merged), view.device)
                a = adapter.lora_A.narrow(1, adapter.site.first_column + column, view.size(1))
                merged.index_add_(0, own, update_of(adapter.lora_B[theirs], a, adapter.scale))
            target[start : start + step] = merged.type_as(weight)
