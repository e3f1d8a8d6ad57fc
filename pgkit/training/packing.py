"""From samples to packed microbatches, and from their values back to samples."""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Number
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from pgkit.arguments import as_count, as_flag
from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collective import Collective, gather
from pgkit.collections.failures import failing_together
from pgkit.collections.modules import ModuleGroups
from pgkit.collections.resolve import resolve_collection
from pgkit.errors import ConfigError
from pgkit.training.bins import plan
from pgkit.training.bundles import kept_together
from pgkit.training.conventions import SHARE_PREFIXES
from pgkit.training.parts.packing import (
    has_encoders,
    hint_at_a_tower,
    pack_with_media,
    unpack_for_all,
)
from pgkit.training.sharing.prefixes import sample_keys
from pgkit.training.trees import plan_trees, shared_size
from pgkit.training.values import TokenValues, map_values
from pgkit.upstream.torch.copies import Copies, to_device, to_host

_ADDED = _BOUNDS, _INDICES, _COUNT = "cu_seqlens", "sample_indices", "sample_count"
_SAMPLES_COMPARED = 64  # by their tokens. The rest are compared by their lengths.


def pack(
    samples: Iterable[Mapping[str, object]],
    max_tokens: int,
    *,
    groups: ProcessGroupCollection | ModuleGroups | None = None,
    keep_together: str | None = None,
    share_prefixes: bool = False,
) -> list[dict[str, Any]]:
    """This replica's microbatches. All members call it, with all of the samples.

    Replicas get nearly equal tokens and, if there are samples enough, the same number of
    microbatches, which the pipeline's schedule can run with no fillers.

    Args:
        samples: Dicts with the same keys. `input_ids` is a 1-D tensor, and other tensors have its
            length as their first axis. A number is repeated for each of the sample's tokens.
        max_tokens: The most real tokens in a microbatch, before it is split over TP or CP.
        groups: The collection that will train on them, or what a `MultimodalModel` is on. Its
            encoders' keys, which samples may lack, then become lists with an entry for each
            sample, and a rank that is not the language model's gets no microbatch.
        keep_together: A key under which each sample has an integer or a string. Samples with equal
            values are neighbours in one microbatch, in the order that they were given.
        share_prefixes: Keep samples that begin alike together, and have the step compute their
            common tokens once. `max_tokens` then counts such a token once. The microbatches still
            hold each sample whole, and have the further key `share_prefixes`.

    Returns:
        Dicts of [1, tokens] tensors, with `cu_seqlens`. For `unpack`, `sample_indices` says where
            in `samples` each sequence came from, and `sample_count` how many there were. Other
            values, such as strings, become lists.

    Raises:
        ConfigError: On every member, if a sample is malformed, if it or those kept with it are
            over the budget, or if members passed different samples.
    """
    found = groups if isinstance(groups, ModuleGroups) else resolve_collection(groups)
    own = functools.partial(_pack, max_tokens=max_tokens, key=keep_together, share=share_prefixes)
    if isinstance(found, ModuleGroups) or has_encoders(found):
        return pack_with_media(samples, found, own)
    return own(samples, lambda _: [], found)


def _pack(
    samples: Iterable[Mapping[str, object]],
    marks_of: Callable[[list[Tensor]], list[Tensor]],
    groups: ProcessGroupCollection,
    max_tokens: int,
    key: str | None,
    share: bool,
) -> list[dict[str, Any]]:
    replicas, multiple = groups.dp.size(), groups.layout.pp if groups.layout.vpp else 1
    with Collective.of(groups).checking("read samples"):
        budget, columns = as_count("max_tokens", max_tokens), _columns(samples)
        share, lengths = as_flag(SHARE_PREFIXES, share), _lengths(columns)
        real = _real_tokens(columns, lengths, budget)
        keys = sample_keys(columns, marks_of(columns["input_ids"])) if share else []

        def size_of(numbers: list[int]) -> int:
            if share:
                return shared_size([keys[number] for number in numbers])
            return sum(real[number] for number in numbers)

        bundles = [] if key is None else kept_together(columns, key, size_of, budget)
        numbers = _numbers(columns)
        trees = plan_trees(keys, bundles, budget, replicas, multiple) if share else None
        keys.clear()  # the microbatches can take their memory
    some = columns["input_ids"][:: len(lengths) // _SAMPLES_COMPARED + 1]
    planned = (*bundles, *itertools.chain(*trees or ()))
    together = [index for each in planned for index in (-1, *each)]
    ids = (each.numpy() for each in to_host(some))
    compared = np.concatenate([[budget, share], real, together, *ids])
    own = zlib.crc32(compared.astype(np.int64).tobytes())
    most, negated = map(max, Collective.of(groups).maxima("pack samples", lambda: [own, -own]))
    if most != -negated:
        raise ConfigError(
            "Ranks passed different samples or max_tokens, or differ in keep_together or "
            "share_prefixes. Pass all samples on every rank, in the same order."
        )
    if trees:
        rows = trees[groups.dp.rank()]
    else:
        sizes = [sum(real[index] for index in bundle) for bundle in bundles] or real
        rows = list(map(sorted, plan(sizes, budget, replicas, multiple)[groups.dp.rank()]))
        if bundles:
            rows = [[index for number in row for index in bundles[number]] for row in rows]
    microbatches = [_joined(columns, numbers, lengths, indices) for indices in rows]
    for microbatch in microbatches if share else ():
        microbatch[SHARE_PREFIXES] = torch.tensor(trees is not None)
    return microbatches


def _columns(samples: Iterable[Mapping[str, object]]) -> dict[str, list[Any]]:
    if isinstance(samples, Mapping) or not isinstance(samples, Iterable):
        raise ConfigError(f"samples is a {type(samples).__name__}. Give a list of dicts.")
    given = list(samples)
    alike = set(map(type, given)) == {dict} and len(set(map(tuple, given))) == 1
    for number, sample in enumerate(() if alike else given):
        if not isinstance(sample, Mapping):
            raise ConfigError(f"Sample {number} is a {type(sample).__name__}. Give a dict.")
        if sample.keys() != given[0].keys():
            raise ConfigError(
                f"Sample {number} has the keys {list(sample)}, and sample 0 has {list(given[0])}. "
                f"Give all of them the same.{hint_at_a_tower([*sample, *given[0]])}"
            )
    keys = list(given[0]) if given else ["input_ids"]
    if "input_ids" not in keys:
        raise ConfigError(f"The samples have no 'input_ids', only {keys}. Add it.")
    for key in {*_ADDED, SHARE_PREFIXES}.intersection(keys):
        raise ConfigError(f"The samples have {key!r}, which pack adds itself. Rename it.")
    return {key: [sample[key] for sample in given] for key in keys}


def _shapes(column: list[object]) -> list[Any]:
    """`()` for a number, and `None` for what is neither that nor a tensor."""
    return [
        value.shape if isinstance(value, Tensor) else () if isinstance(value, Number) else None
        for value in column
    ]


def _described(value: object) -> str:
    return f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def _vector_sizes(column: list[object]) -> list[int]:
    """0 for what is not a 1-D tensor. This is several times as fast as asking for shapes."""
    return [v.numel() if isinstance(v, Tensor) and v.dim() == 1 else 0 for v in column]


def _lengths(columns: dict[str, list[object]]) -> list[int]:
    lengths = _vector_sizes(columns["input_ids"])
    if 0 in lengths:
        found = _described(columns["input_ids"][number := lengths.index(0)])
        raise ConfigError(
            f"Sample {number}'s input_ids is of {found}. Give a non-empty 1-D tensor."
            + hint_at_a_tower(columns)
        )
    for key, column in columns.items():
        if key == "input_ids" or set(map(type, column)) <= {int, float}:
            continue
        if _vector_sizes(column) == lengths:
            continue
        first = (shapes := _shapes(column))[0]
        for number, (value, shape, length) in enumerate(zip(column, shapes, lengths, strict=True)):
            is_array = shape is None and isinstance(value, np.ndarray)
            if is_array or shape != (first and (length, *first[1:])):
                raise ConfigError(
                    f"Sample {number}'s {key} is of {_described(value)}, and it has {length} "
                    "tokens. In every sample, give a tensor with one entry for each token, or in "
                    f"every sample a number.{hint_at_a_tower([key])}"
                )
    return lengths


def _real_tokens(columns: dict[str, list[Any]], lengths: list[int], budget: int) -> list[int]:
    masks = columns.get("attention_mask")
    real = lengths
    if masks and isinstance(masks[0], Tensor) and masks[0].dim() == 1:
        seen = (torch.cat(masks) != 0).cumsum(0).cpu()[torch.tensor(lengths).cumsum(0) - 1]
        real = seen.diff(prepend=seen.new_zeros(1)).clamp(min=1).tolist()
    if (longest := max(real, default=0)) > budget:
        raise ConfigError(
            f"Sample {real.index(longest)} has {longest} tokens, and max_tokens={budget}. Raise "
            "max_tokens, or shorten the sample."
        )
    return real


def _numbers(columns: dict[str, list[object]]) -> dict[str, Tensor]:
    """The columns with a number for each sample, so that all microbatches get one dtype."""
    numbers = {}
    for key in (key for key, column in columns.items() if _shapes(column[:1]) == [()]):
        column = columns[key]
        try:
            exact = torch.float32 if float in set(map(type, column)) else None
            numbers[key] = torch.tensor(column, dtype=exact).to(getattr(column[0], "device", "cpu"))
        except (ValueError, RuntimeError, TypeError) as error:
            raise ConfigError(
                f"The samples' {key} holds a number that no tensor can ({error}). Give it as text."
            ) from error
    return numbers


def _joined(
    columns: dict[str, list[Any]],
    numbers: dict[str, Tensor],
    lengths: list[int],
    indices: list[int],
) -> dict[str, Any]:
    sizes = [lengths[index] for index in indices]
    added = np.cumsum([0, *sizes]), np.array(indices), np.array(len(lengths))
    microbatch: dict[str, Any] = {}
    for key, column in columns.items():
        if key in numbers:
            microbatch[key] = _repeated(numbers[key][indices], sizes)
        else:
            values = [column[index] for index in indices]
            microbatch[key] = torch.cat(values)[None] if isinstance(values[0], Tensor) else values
    return microbatch | dict(zip(_ADDED, map(torch.from_numpy, added), strict=True))


def _repeated(values: Tensor, sizes: list[int]) -> Tensor:
    """torch's `repeat_interleave` is several times as slow as NumPy on short rows."""
    if values.is_cpu and values.dtype != torch.bfloat16:
        return torch.from_numpy(values.numpy().repeat(sizes))[None]
    return values.repeat_interleave(torch.tensor(sizes, device=values.device))[None]


def lacks_samples(microbatches: Sequence[Any]) -> bool:
    """Whether they come from `pack`, which gave other replicas the rest."""
    if not all(map(is_packed, microbatches)):
        return False
    times: dict[int, Tensor] = {}  # how often each sample is there, for each size of batch
    for each in microbatches:
        count = int(each[_COUNT])
        times[count] = times.get(count, 0) + torch.bincount(each[_INDICES].cpu(), minlength=count)
    return any(bool(each.min() != each.max()) for each in times.values())


def is_packed(microbatch: object) -> bool:
    return isinstance(microbatch, Mapping) and set(_ADDED) <= microbatch.keys()


def unpack(
    values: Iterable[object],
    microbatches: Iterable[Mapping[str, object]],
    *,
    groups: ProcessGroupCollection | ModuleGroups | None = None,
) -> list[Any]:
    """One entry for each sample, in the order that `pack` was given. All members call it.

    Args:
        values: For each of this replica's microbatches, a [1, tokens, ...] tensor or a
            `TokenValues`, as from `compute_log_probs`.
        microbatches: What `pack` returned on this rank.
        groups: As for `pack`.

    Returns:
        On every rank, the values of all replicas' samples, without the first axis, on
            `groups.device`.

    Raises:
        ConfigError: On every member, if the values do not fit the microbatches, or if a sample is
            missing or there twice.
    """
    if isinstance(groups, ModuleGroups):
        return unpack_for_all(groups, lambda own: unpack(values, microbatches, groups=own))
    groups = resolve_collection(groups)
    with Collective.of(groups).checking("unpack values"):
        values, microbatches = list(values), list(microbatches)
        if len(values) != len(microbatches):
            raise ConfigError(
                f"There are {len(values)} values for {len(microbatches)} microbatches. "
                "Give one for each."
            )
        copies = Copies()
        own = [_labelled(*pair, copies) for pair in zip(values, microbatches, strict=True)]
        copies.wait()
    with failing_together(groups, "unpack values"):
        everyone = gather(own, groups.dp).values() if groups.dp.size() > 1 else [own]
    found = [
        pair
        for indices, sizes, packed, _ in itertools.chain(*everyone)
        for pair in zip(indices, _split(packed, sizes, groups.device), strict=True)
    ]
    found.sort(key=lambda pair: pair[0])
    with Collective.of(groups).checking("order samples"):
        count = max((count for *_, count in itertools.chain(*everyone)), default=0)
        for place, index in enumerate([*(index for index, _ in found), count]):
            if index != place:
                fault = f"{index} is there twice" if index < place else f"{place} is missing"
                raise ConfigError(f"Sample {fault}. Pass all that one call of pack returned.")
    return [each for _, each in found]


def _labelled(
    values: object, microbatch: Any, copies: Copies
) -> tuple[list[int], list[int], object, int]:
    if not is_packed(microbatch):
        raise ConfigError(f"A microbatch lacks one of {_ADDED}. Pass those that pack returned.")
    sizes = microbatch[_BOUNDS].diff().tolist()

    def row(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Tensor) or tensor.shape[:2] != (1, sum(sizes)):
            raise ConfigError(
                f"A microbatch's values are of {_described(tensor)}. Give a tensor whose shape "
                f"starts with {[1, sum(sizes)]}."
            )
        return copies.to_host(tensor[0].detach().clone())  # a view would be sent with its storage

    rows = map_values(row, values) if isinstance(values, TokenValues) else row(values)  # type: ignore[arg-type]
    return microbatch[_INDICES].tolist(), sizes, rows, int(microbatch[_COUNT])


def _split(packed: Any, sizes: list[int], device: torch.device) -> Sequence[object]:
    if isinstance(packed, Tensor):
        return torch.split(to_device(packed, device), sizes)
    fields = attrs.astuple(packed, recurse=False)
    parts = (
        [None] * len(sizes) if each is None else _split(each, sizes, device) for each in fields
    )
    return list(itertools.starmap(TokenValues, zip(*parts, strict=True)))
