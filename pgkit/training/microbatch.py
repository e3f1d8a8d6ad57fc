"""Check a user's microbatch and find its sequences. It needs no processes."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from pgkit.arguments import as_flag, number_spelled
from pgkit.errors import ConfigError
from pgkit.protocols import Chunk
from pgkit.training import conventions
from pgkit.training.conventions import IGNORED_LABEL, SHARE_PREFIXES
from pgkit.training.options import StepOptions
from pgkit.training.routing import read_routed_experts
from pgkit.upstream.torch.copies import Copies, to_device

ONLY_TEXT = "pgkit.only_text"  # [batch, sequence] on the CPU: true where no id is a placeholder
ALSO_READ = "pgkit.also_read"  # a function of the microbatch: further inputs, for each token


@attrs.frozen(eq=False)
class Microbatch:
    """A checked microbatch. Its own tensors are on the CPU and [batch, sequence].

    Attributes:
        given: The user's dict, with pgkit's names added for keys of the same meaning.
        labels: 0 where there is no label.
        positions: Each token's position in its sequence.
        weights: How much each token counts in the loss.
        kept: The flat indices of the tokens that are not padding.
        lengths: The sequences in `kept`, or `None` if each whole row is one.
        sequence: Each token's sequence, of the `sequences` that a user would count.
        temperature: Each token's, or `None` if all are 1.
        routed_experts: [batch, sequence, MoE layers, top k], or `None` if the routers are free.
        may_share: Whether the user asked for common prefixes to be computed once.
    """

    given: Mapping[str, object]
    input_ids: Tensor
    labels: Tensor
    has_label: Tensor
    weights: Tensor
    kept: Tensor
    lengths: list[int] | None
    positions: Tensor
    sequence: Tensor
    sequences: int
    temperature: Tensor | None
    routed_experts: Tensor | None
    may_share: bool

    @property
    def real_lengths(self) -> list[int]:
        rows, length = self.input_ids.shape
        return [length] * rows if self.lengths is None else self.lengths or [0]

    def by_sequence(self, weights: Tensor) -> Tensor:
        """`weights`, scaled to add up to 1 in each sequence that has any."""
        totals = torch.bincount(self.sequence.flatten(), weights.flatten().double())
        return (weights / totals.where(totals > 0, 1)[self.sequence]).float()

    def shifted(self, values: Tensor, ahead: int) -> Tensor:
        """For each token, the value `ahead` tokens on in its sequence, or 0 if there is none."""
        here, there = self.kept[:-ahead], self.kept[ahead:]
        within = self.sequence.flatten()[here] == self.sequence.flatten()[there]
        result = values.new_zeros(values.numel())
        result[here[within]] = values.flatten()[there[within]]
        return result.view_as(values)

    def labels_ahead(self, ahead: int) -> Tensor:
        """For multi-token prediction. With an `output_fn`, the user need not give any labels."""
        if self.given.get("labels") is None:
            return self.shifted(self.input_ids, ahead + 1)
        return self.shifted(self.labels, ahead)

    def ids_for_media(self) -> Tensor:
        """The real tokens in one row, with -1 where `ONLY_TEXT` says that none is a placeholder."""
        text: Any = self.given.get(ONLY_TEXT)
        ids = self.input_ids if text is None else self.input_ids.masked_fill(text, -1)
        return ids.flatten()[self.kept]

    def masked(self, values: Tensor) -> Tensor:
        """Per-token `values`, with 0 on padding and where the label is -100, even for a NaN."""
        return values.masked_fill(~per_value(self.has_label, values), 0)


def per_value(mask: Tensor, values: Tensor) -> Tensor:
    """A [batch, sequence] mask that lines up with `values`, which may be a vector per token."""
    return to_device(mask, values.device).view(*mask.shape, *(1 for _ in values.shape[2:]))


def drop_non_finite_grads(values: Tensor, uncounted: Tensor) -> None:
    """A function may well have no finite derivative on a token that does not count."""
    if values.requires_grad and uncounted.any():
        mask = per_value(uncounted, values)
        values.register_hook(lambda grad: torch.where(mask, grad.nan_to_num(0, 0, 0), grad))


def with_host_copies(microbatches: Iterable[object]) -> Iterator[tuple[Any, Any]]:
    """Each one, and the same with the tensors that pgkit reads on the host. It takes one wait."""
    copies, remaining = Copies(), iter(microbatches)

    def pair(given: object) -> tuple[object, object]:
        if not isinstance(given, Mapping):
            return given, given
        copied = {
            key: copies.to_host(value)
            for key, value in given.items()
            if isinstance(value, Tensor) and value.is_cuda and conventions.may_be_read(key, value)
        }
        return ({**given}, {**given, **copied}) if copied else (given, given)

    for given, on_host in map(pair, remaining):
        later = [] if on_host is given else list(map(pair, remaining))
        copies.wait()
        yield from [(given, on_host), *later]


def read_microbatch(given: object, chunk: Chunk, options: StepOptions) -> Microbatch:
    """Raise now for whatever would fail later on one stage alone, and leave the others waiting."""
    if not isinstance(given, Mapping):
        raise ConfigError(f"it is a {type(given).__name__}. Give a dict with input_ids and labels.")
    given = conventions.in_own_keys(given)
    input_ids = _per_token(given, "input_ids", None, whole_numbers=True)
    if options.output_fn is None or given.get("labels") is not None:
        labels = _per_token(given, "labels", input_ids, whole_numbers=True)
    else:
        labels = torch.zeros_like(input_ids)

    keep = torch.ones_like(input_ids, dtype=torch.bool)
    if given.get("attention_mask") is not None:
        conventions.check_attention_mask(mask := _per_token(given, "attention_mask", input_ids))
        keep = mask != 0
    kept = keep.flatten().nonzero().flatten()
    starts = keep & (keep.cumsum(1) == 1)
    given_positions = None
    if given.get("position_ids") is not None:
        given_positions = _per_token(given, "position_ids", input_ids, whole_numbers=True)
        starts |= keep & (given_positions == 0)
    sequence = starts.flatten().cumsum(0)
    numbers, count = torch.arange(len(keep)).repeat_interleave(keep.size(1)), len(keep)
    if given.get("cu_seqlens") is not None:
        bounds = torch.as_tensor(given["cu_seqlens"]).cpu()
        numbers, count = _sequence_numbers(bounds, input_ids.numel()), len(bounds) - 1
        sequence += numbers
    lengths = sequence[kept].unique_consecutive(return_counts=True)[1]
    if len(numbers[kept].unique_consecutive()) != len(lengths):  # they are cut further
        numbers[kept], count = torch.arange(len(lengths)).repeat_interleave(lengths), len(lengths)

    has_default_loss = options.trains and options.loss_fn is None
    if options.output_fn is None and given.get("shift_labels") is None:
        flat = (each.flatten()[kept] for each in (input_ids, labels, sequence))
        may_shift = has_default_loss and given.get("loss_mask") is None
        labels = labels.masked_scatter(keep, conventions.shifted_labels(*flat, may_shift=may_shift))
    has_label = keep & (labels != IGNORED_LABEL)
    weights = has_label.float()
    if given.get("loss_mask") is not None:
        weights *= _per_token(given, "loss_mask", input_ids)
        if not (weights.isfinite() & (weights >= 0)).all():
            raise ConfigError("loss_mask holds a negative or non-finite weight. Give 0 or more.")
    vocabulary = getattr(chunk, "vocab_size", None)
    vocabulary = getattr(vocabulary, "unpadded", vocabulary)
    _check_range("input_ids", input_ids[keep], vocabulary, "the model's vocab_size")
    _check_range("labels", labels[has_label], vocabulary, "the model's vocab_size")
    conventions.check_unread_keys(
        given, has_label, sequence.view_as(keep).where(keep, -1), has_default_loss=has_default_loss
    )

    offsets = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
    positions = torch.arange(len(kept)) - offsets

    learned = getattr(chunk, "position_embedding_type", None) == "learned_absolute"
    if given_positions is not None:
        shifts = given_positions.flatten()[kept] - positions
        if not learned and not shifts.equal(shifts[offsets]):
            raise ConfigError(
                "position_ids skip or repeat inside a sequence, which rotary embeddings would "
                "ignore. Count up from 0 in each sequence, and mark padding in attention_mask."
            )
        positions = positions + shifts
    if learned:
        _check_range("positions", positions, chunk.max_sequence_length, "max_sequence_length")

    rows = len(kept) == input_ids.numel() and len(lengths) == len(input_ids)
    rows = rows and bool((lengths == input_ids.size(1)).all())
    sequences = None if rows else lengths.tolist()
    positions = torch.zeros_like(input_ids).masked_scatter(keep, positions)
    return Microbatch(
        *(given, input_ids, labels * has_label, has_label, weights, kept, sequences, positions),
        sequence=numbers.view_as(keep) * keep,
        sequences=count,
        temperature=None if options.output_fn else _temperature(given, options, has_label),
        routed_experts=read_routed_experts(given.get("routed_experts"), keep, chunk),
        may_share=_may_share(given.get(SHARE_PREFIXES)),
    )


def _may_share(value: object) -> bool:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = bool(value)
    return as_flag(SHARE_PREFIXES, value)


def _temperature(given: Mapping[str, object], options: StepOptions, used: Tensor) -> Tensor | None:
    value = options.temperature if (own := given.get("temperature")) is None else own
    if not isinstance(value, Tensor):
        value = torch.tensor(number_spelled(value), dtype=torch.float32)
    if value.shape not in ((), (1,), used.shape[:1], (len(used), 1), used.shape):
        raise ConfigError(
            f"temperature has shape {list(value.shape)}. Give a number, one for each row, "
            f"{list(used.shape[:1])}, or one for each token, {list(used.shape)}."
        )
    each = value.detach().cpu().float().reshape(len(value) if value.dim() else 1, -1).where(used, 1)
    if len(bad := each[~(each.isfinite() & (each > 0))]):
        found = float(bad[0]) if isinstance(own, Tensor) else own
        raise ConfigError(f"temperature holds {found!r}. Give numbers above 0.")
    return None if (each == 1).all() else each


def _per_token(
    given: Mapping[str, object], key: str, like: Tensor | None, *, whole_numbers: bool = False
) -> Tensor:
    if key not in given:
        raise ConfigError(f"it has no {key!r}, only {list(given)}. Add it.")
    value = given[key]
    if not isinstance(value, Tensor) or value.dim() != 2 or value.numel() == 0:
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise ConfigError(f"{key} is of {found}. Give a non-empty [batch, sequence] tensor.")
    if like is not None and value.shape != like.shape:
        raise ConfigError(
            f"{key} has shape {list(value.shape)}. Give it that of input_ids, {list(like.shape)}."
        )
    if whole_numbers and (value.is_floating_point() or value.dtype == torch.bool):
        raise ConfigError(f"{key} has dtype {value.dtype}. Give integers.")
    return value.detach().cpu().long() if whole_numbers else value.detach().cpu()


def _check_range(key: str, values: Tensor, limit: int | None, source: str) -> None:
    if limit is not None and len(outside := values[(values < 0) | (values >= limit)]):
        raise ConfigError(
            f"{key} holds {int(outside[0])}, and {source} is {limit}. Give 0 to {limit - 1}."
        )


def _sequence_numbers(bounds: Tensor, tokens: int) -> Tensor:
    valid = bounds.dim() == 1 and len(bounds) > 1 and not bounds.is_floating_point()
    if not valid or bounds[0] != 0 or bounds[-1] != tokens or (bounds.diff() < 0).any():
        raise ConfigError(
            f"cu_seqlens is {bounds.tolist()}. Give integers that rise from 0 to {tokens}, "
            "the number of tokens."
        )
    return torch.arange(len(bounds) - 1).repeat_interleave(bounds.diff())
