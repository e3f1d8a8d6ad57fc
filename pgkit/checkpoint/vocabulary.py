"""Which rows of a stored tensor a model takes, where either may be padded for its TP size."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from pgkit.checkpoint.storage.errors import CheckpointError
from pgkit.checkpoint.storage.keys import VOCABULARY_ITEM
from pgkit.checkpoint.storage.reader import CheckingReader
from pgkit.tensors.optimizer import PREFIX
from pgkit.tensors.shard import Shard

HEAD_PREFIX = "output_layer."


class RowMatch(NamedTuple):
    """The real rows of the stored tensor and of the model's. They differ only if not strict."""

    saved: int
    own: int


def real_rows(shards: Iterable[Shard]) -> dict[str, int | None]:
    """What a save records."""
    return {shard.key: shard.vocabulary for shard in shards if shard.padded}


def weight_key(key: str) -> str:
    """The key of the weight that an optimizer's state belongs to, or else `key` itself."""
    return key.removeprefix(PREFIX).partition(".")[2] if key.startswith(PREFIX) else key


class StoredVocabulary:
    """What a checkpoint says about padding. Megatron, and pgkit up to 0.2, recorded nothing.

    Args:
        given: The caller's `vocab_size`, which stands for a side that does not know its own.
        are_zero: Whether the stored rows of a key, from some row on, are all zero.
    """

    def __init__(
        self,
        reader: CheckingReader,
        given: int | None,
        are_zero: Callable[[str, int, int], bool],
        *,
        strict: bool,
    ) -> None:
        self._reader, self._given, self._are_zero, self._strict = reader, given, are_zero, strict
        self._recorded: dict[str, int | None] | None = None
        if VOCABULARY_ITEM in reader.items:
            self._recorded = reader.read_object(VOCABULARY_ITEM)

    def may_be_padded(self, key: str) -> bool:
        return self._recorded is None or weight_key(key) in self._recorded

    def match(self, shard: Shard, key: str) -> RowMatch | None:
        """`None` if the tensors are alike. It raises if a strict load would lose or invent rows."""
        axis, weight = shard.stacked_axes, weight_key(key)
        rows = RowMatch(self._reader.tensors[key].size[axis], shard.global_shape[axis])
        saved, own = (self._recorded or {}).get(weight), shard.vocabulary
        if self._given is not None:
            self._check_given(key, rows, saved, own)
            # A program that pads for itself trains those rows too, so all that fit are kept.
            saved = own = own or min(rows)
        if rows.saved == rows.own and (saved == own or None in (saved, own)):
            return None
        if own is None:
            own = rows.own
        if saved is None:
            saved = own if self._is_padding(weight, axis, own, shard) else rows.saved
        if saved != own and self._strict:
            raise self._refusal(shard, key, RowMatch(saved, own))
        return RowMatch(saved, own)

    def _is_padding(self, weight: str, axis: int, real: int, shard: Shard) -> bool:
        """Whether the stored rows past `real` hold nothing: they are zero, or never trained."""
        tensors, record = self._reader.tensors, self._reader.record
        if weight not in tensors or (rows := tensors[weight].size[axis]) <= real:
            return False
        if self._are_zero(weight, axis, real):
            return True
        # `gpt_model_kwargs` pads just enough, with rows that are drawn and then get no gradient.
        if record is None or self._recorded is not None or shard.vocabulary is None:
            return False
        moment = f"{PREFIX}exp_avg_sq.{weight}"
        just_enough = rows - real < record.layout.tp
        return just_enough and moment in tensors and self._are_zero(moment, axis, real)

    def _check_given(self, key: str, rows: RowMatch, saved: int | None, own: int | None) -> None:
        assert self._given is not None
        for side, count, real in (("checkpoint", rows.saved, saved), ("model", rows.own, own)):
            if count < self._given or real not in (None, self._given):
                raise CheckpointError(
                    f"vocab_size={self._given}, but {key} has {real or count} real rows in the "
                    f"{side}. Give the size of the vocabulary that both have, or leave it out."
                )

    def _refusal(self, shard: Shard, key: str, real: RowMatch) -> CheckpointError:
        shape = tuple(self._reader.tensors[key].size)
        if shard.vocabulary and (self._recorded or {}).get(weight_key(key)):
            cause = f"It is of a vocabulary of {real.saved}, and the model's has {real.own} tokens."
        else:
            cause = "If the further rows only pad one vocabulary, pass its size as vocab_size=."
        return CheckpointError(
            f"{key} in {self._reader.folder} has shape {shape}, and here it has "
            f"{shard.global_shape}. {cause} To load the rows that both have, pass strict=False."
        )
