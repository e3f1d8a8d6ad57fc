"""Load a GPT's checkpoint into the equivalent hybrid model, and the reverse.

A GPT's layer n is the hybrid's layers 2n, with the attention, and 2n + 1, with the MLP or the
experts. The model's shards take the checkpoint's keys, and the optimizer's state follows them.
"""

import functools
import re
from collections.abc import Callable, Collection, Iterable

import attrs

from pgkit.checkpoint.contents import Contents
from pgkit.checkpoint.storage.errors import CheckpointError
from pgkit.tensors.box import Box
from pgkit.tensors.shard import Shard
from pgkit.upstream.megatron.language_models import CLASSES, LanguageModel, is_hybrid

_GPT_NORM, _HYBRID_NORM = "decoder.final_layernorm.", "decoder.final_norm."
_LAYERS = "decoder.layers."
_IN_LAYER = re.compile(r"decoder\.layers\.(?:(\d+)\.)?(.+)")
_HALF = {"input_layernorm": 0, "self_attention": 0, "pre_mlp_layernorm": 1, "mlp": 1}


def under_stored_keys(contents: Contents, stored: Collection[str]) -> Contents:
    """`contents` itself, unless the checkpoint is of the other class."""
    model: LanguageModel = contents.modules[0][0] if contents.modules else None
    if not isinstance(model, CLASSES):
        return contents
    own, other = (_HYBRID_NORM, _GPT_NORM) if is_hybrid(model) else (_GPT_NORM, _HYBRID_NORM)
    if f"{own}weight" in stored or f"{other}weight" not in stored:
        return contents
    rename: Callable[[Shard], Shard] = _in_hybrid
    if is_hybrid(model):
        _require_halves((shard.key for shard in contents.shards), "model")
        numbered = any(found[1] for found in map(_IN_LAYER.fullmatch, stored) if found)
        rename = functools.partial(_in_gpt, None if numbered else model.config.num_layers // 2)
    else:
        _require_halves(stored, "checkpoint")
    shards = [
        attrs.evolve(shard, key=shard.key.replace(own, other))
        if shard.key.startswith(own)
        else rename(shard)
        for shard in contents.shards
    ]
    # FP8's scales start afresh. Under its own key, a layer would find those of another.
    entries = [e for e in contents.entries if not (e.of_engine and e.key.startswith(_LAYERS))]
    return attrs.evolve(contents, shards=shards, entries=entries)


def _half_of(name: str) -> int | None:
    return _HALF.get(name.partition(".")[0])


def _require_halves(keys: Iterable[str], holder: str) -> None:
    for found in filter(None, map(_IN_LAYER.fullmatch, sorted(keys))):
        if not found[1] or _half_of(found[2]) != int(found[1]) % 2:
            raise CheckpointError(
                "A checkpoint crosses between a GPTModel and a hybrid model whose pattern has "
                f"'*-' or '*E' for each of its layers, and the hybrid {holder} has {found[0]}. "
                "Build the model as it was saved."
            )


def _in_gpt(stacked_layers: int | None, shard: Shard) -> Shard:
    """A GPT whose layers are alike stacks them along a first axis."""
    if not (found := _IN_LAYER.fullmatch(shard.key)):
        return shard
    layer = int(found[1]) // 2
    if stacked_layers is None:
        return attrs.evolve(shard, key=f"{_LAYERS}{layer}.{found[2]}")
    return attrs.evolve(
        shard,
        key=_LAYERS + found[2],
        global_shape=(stacked_layers, *shard.global_shape),
        box=Box((layer, *shard.box.offset), (1, *shard.box.shape)),
        stacked_axes=shard.stacked_axes + 1,
        tensor=shard.tensor[None],
    )


def _in_hybrid(shard: Shard) -> Shard:
    found = _IN_LAYER.fullmatch(shard.key)
    if not found or (half := _half_of(found[2])) is None:
        return shard
    if found[1]:
        return attrs.evolve(shard, key=f"{_LAYERS}{2 * int(found[1]) + half}.{found[2]}")
    return attrs.evolve(
        shard,
        key=f"{_LAYERS}{2 * shard.box.offset[0] + half}.{found[2]}",
        global_shape=shard.global_shape[1:],
        box=Box(shard.box.offset[1:], shard.box.shape[1:]),
        stacked_axes=shard.stacked_axes - 1,
        tensor=shard.tensor[0],
    )
