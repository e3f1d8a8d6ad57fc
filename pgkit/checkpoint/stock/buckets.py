"""Where each parameter lies in a `dp_reshardable` checkpoint, which stores only flat buckets.

Each model-parallel rank had a buffer for each chunk and dtype, and its experts had their own. A
buffer holds its parameters in reverse order, each from a multiple of 64, and is cut into buckets.
The checkpoint names no parameter, but it stores a bucket in runs that end where parameters do. So
an order fits only if every parameter is made of whole runs, and no run is left over.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import TensorStorageMetadata
from torch.distributed.checkpoint.metadata import MetadataIndex

from pgkit.checkpoint.contents import Contents
from pgkit.checkpoint.stock.pieces import StatePiece, pieces_of_run, state_key
from pgkit.layout import Layout
from pgkit.tensors.aliases import match_keys
from pgkit.tensors.shard import Shard

_ALIGNMENT = 64
_BUCKET_KEY = re.compile(
    r"(?:chained_(\d+)\.)?optimizer\.distributed\.dp_group_idx_(\d+)\.gbuf_idx_(\d+)"
    r"\.dtype_.+\.bucket_idx_(\d+)\.(\w+)"
)
_EXPERT_WEIGHT = re.compile(r"\.experts\..*linear_fc(\d)")


class _Parameter(NamedTuple):
    """One of this rank's trained parameters. Its shards have the keys and shapes as stored."""

    layer: str
    shards: list[Shard]
    dtype: torch.dtype

    @property
    def key(self) -> str:
        return self.shards[0].key

    @property
    def numel(self) -> int:
        return sum(shard.box.numel for shard in self.shards)


class _Bucket(NamedTuple):
    """`keys` has the stored key of each kind of state, and `runs` each run's length by start."""

    keys: dict[str, str]
    runs: dict[int, int]
    numel: int


_Buffer = list[_Bucket]


def fitting_pieces(
    stored: Mapping[str, TensorStorageMetadata],
    expert_links: Container[int],
    weights: Mapping[str, TensorStorageMetadata],
    contents: Contents,
    layout: Layout,
) -> list[list[StatePiece]]:
    """This rank's state, once for each order of its parameters that fits the buckets.

    Args:
        stored: The tensors of the optimizer's checkpoint.
        expert_links: Which of the chained optimizers had the experts.
        weights: The stored weights, if there are any.
        contents: The model, which must be split as it was when it was saved.
        layout: The model's.
    """
    buffers, at = _saved_buffers(stored, expert_links), layout.coords(dist.get_rank())
    stage_start = layout.tp * at.pp
    of_experts = buffers.get((True, at.expt_tp + layout.expt_tp * (at.ep + layout.ep * at.pp)), [])
    chunks = list(_trained_parameters(contents, weights, layout.tp))
    fitting: list[list[StatePiece]] = []
    for order in _orders(chunks):
        dense, experts = _in_buffers(order, apart=any(is_expert for is_expert, _ in buffers))
        try:
            pieces = list(_pieces(experts, of_experts))
            pieces += _pieces(dense, buffers.get((False, stage_start + at.tp), []))
            # With other padding, this rank's rows of the vocabulary were on other ranks.
            for other in set(range(layout.tp)) - {at.tp}:
                saved = buffers.get((False, stage_start + other), [])
                pieces += _pieces(dense, saved, ranks_away=other - at.tp)
        except _DoesNotFit:
            continue
        if not any(set(pieces) == set(earlier) for earlier in fitting):
            fitting.append(pieces)
    return fitting


class _DoesNotFit(Exception):
    pass


def _saved_buffers(
    stored: Mapping[str, TensorStorageMetadata], expert_links: Container[int]
) -> dict[tuple[bool, int], list[_Buffer]]:
    """In order, by whether they hold experts and by their model-parallel rank."""
    keys: dict[tuple[int, ...], dict[str, str]] = defaultdict(dict)
    for key in stored:
        if found := _BUCKET_KEY.fullmatch(key):
            keys[tuple(int(number or 0) for number in found.groups()[:-1])][found[5]] = key
    by_rank: dict[tuple[bool, int], dict[tuple[int, int], _Buffer]] = defaultdict(dict)
    for (link, rank, buffer, _), by_name in sorted(keys.items()):
        tensor = stored[by_name["param"]]
        runs = {chunk.offsets[0]: chunk.sizes[0] for chunk in tensor.chunks if chunk.sizes[0]}
        buckets = by_rank[link in expert_links, rank].setdefault((link, buffer), [])
        buckets.append(_Bucket(by_name, runs, tensor.size[0]))
    return {rank: list(buffers.values()) for rank, buffers in by_rank.items()}


def _trained_parameters(
    contents: Contents, weights: Mapping[str, TensorStorageMetadata], tp: int
) -> Iterator[list[_Parameter]]:
    names = match_keys((shard.key for shard in contents.shards), weights)
    shards_of = defaultdict(list)
    for shard in contents.shards:
        shard = attrs.evolve(shard, key=names.get(shard.key, shard.key))
        if shard.padded and shard.key in weights:
            shard = _padded_as_stored(shard, tuple(weights[shard.key].size), tp)
        shards_of[shard.owner.data_ptr()].append(shard)
    for module, _ in contents.modules:
        chunk = []
        for name, parameter in module.named_parameters():
            if parameter.requires_grad and (shards := shards_of[parameter.data_ptr()]):
                layer = re.match(r".*layers\.\d+\.", name)
                stored = weights.get(shards[0].key)
                dtype = stored.properties.dtype if stored else parameter.dtype
                chunk.append(_Parameter(layer[0] if layer else name, shards, dtype))
        yield chunk


def _padded_as_stored(shard: Shard, shape: tuple[int, ...], tp: int) -> Shard:
    axis, box = shard.stacked_axes, shard.box
    if len(shape) != len(box.shape) or box.shape[axis] * tp != shard.global_shape[axis]:
        return attrs.evolve(shard, padded=False)
    rows, rank = shape[axis] // tp, box.offset[axis] // box.shape[axis]
    return attrs.evolve(shard, global_shape=shape, box=box.along(axis, rank * rows, rows))


def _orders(chunks: list[list[_Parameter]]) -> Iterator[list[list[_Parameter]]]:
    """The model's own order, and those that it has with Megatron's other kinds of layers."""
    yield chunks
    for fused_norm in (False, True):
        for grouped in (False, True):
            yield [_reordered(chunk, fused_norm, grouped) for chunk in chunks]


def _reordered(chunk: list[_Parameter], fused_norm: bool, grouped: bool) -> list[_Parameter]:
    """Transformer Engine's attention has its first norm inside the QKV projection, and its grouped
    experts have all of their first weights before any second one."""

    def first_of(layer: str, part: str) -> int:
        return next(at for at, each in layers[layer] if part in each.key)

    def place(at: int, parameter: _Parameter) -> tuple[float, ...]:
        if "self_attention.linear_qkv.layer_norm_" in parameter.key:
            follower = "linear_qkv." if fused_norm else "self_attention."
            others = (n for n, each in layers[parameter.layer] if "layer_norm_" not in each.key)
            return (next((n for n in others if follower in chunk[n].key), at) - 0.5, at)
        if found := _EXPERT_WEIGHT.search(parameter.key):
            shard = parameter.shards[0]
            expert, linear = shard.box.offset[shard.stacked_axes - 1], int(found[1])
            inner = (linear, expert) if grouped else (expert, linear)
            return (first_of(parameter.layer, ".experts."), *inner, at)
        return (at,)

    layers = defaultdict(list)
    for at, parameter in enumerate(chunk):
        layers[parameter.layer].append((at, parameter))
    return [parameter for _, parameter in sorted(enumerate(chunk), key=lambda pair: place(*pair))]


def _in_buffers(
    chunks: list[list[_Parameter]], *, apart: bool
) -> tuple[list[list[_Parameter]], list[list[_Parameter]]]:
    """The parameters of each dense buffer, and of each of the experts'."""
    dense: dict[object, list[_Parameter]] = defaultdict(list)
    experts: dict[object, list[_Parameter]] = defaultdict(list)
    for number, chunk in enumerate(chunks):
        for parameter in chunk:
            buffers = experts if apart and ".experts." in parameter.key else dense
            buffers[number, parameter.dtype].append(parameter)
    return list(dense.values()), list(experts.values())


def _pieces(
    own: Sequence[list[_Parameter]], saved: Sequence[_Buffer], ranks_away: int = 0
) -> Iterator[StatePiece]:
    """From another tensor-parallel rank, only the vocabulary is taken."""
    if len(own) != len(saved):
        raise _DoesNotFit
    for parameters, buffer in zip(own, saved, strict=True):
        for parameter, bucket, starts in _placed(parameters, buffer):
            for shard in parameter.shards:
                box, axis = shard.box, shard.stacked_axes
                if ranks_away:
                    if not shard.padded:
                        continue
                    rows = box.shape[axis]
                    box = box.along(axis, box.offset[axis] + ranks_away * rows, rows)
                origin = starts[0] + int(
                    shard.tensor.storage_offset() - shard.owner.storage_offset()
                )
                for name, stored_key in bucket.keys.items():
                    whole = (state_key(name, shard.key), shard.global_shape, box)
                    for start in starts:
                        item = MetadataIndex(stored_key, (start,))
                        yield from pieces_of_run(*whole, item, start - origin, bucket.runs[start])


def _placed(
    parameters: list[_Parameter], buffer: _Buffer
) -> Iterator[tuple[_Parameter, _Bucket, list[int]]]:
    """Each parameter with its bucket, and the starts of its runs there."""
    waiting = list(parameters)
    for bucket in buffer:
        at = 0
        while at < bucket.numel:
            if not waiting:
                raise _DoesNotFit
            parameter, starts = waiting.pop(), []
            end = at + parameter.numel
            while at < end and at in bucket.runs:
                starts.append(at)
                at += bucket.runs[at]
            if at != end or end > bucket.numel:
                raise _DoesNotFit
            yield parameter, bucket, starts
            at = -(-end // _ALIGNMENT) * _ALIGNMENT
    if waiting:
        raise _DoesNotFit
