"""Microbatches that were made for another library: read those that can be, and refuse the rest.

Keys that pgkit does not know are the user's own, so only those are refused whose being passed over
would change what is trained.
"""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from pgkit.errors import ConfigError, did_you_mean

_SAME_MEANING = {
    "shift_labels": "labels",
    "cu_seq_lens_q": "cu_seqlens",
    "cu_seqlens_q": "cu_seqlens",
}
_FOR_THE_MODEL = ("attention_mask", "position_ids", "cu_seqlens", "routed_experts")
_FOR_THE_LOSS = ("loss_mask", "temperature")
OWN_KEYS = frozenset(("input_ids", "labels", *_FOR_THE_MODEL, *_FOR_THE_LOSS))
_WEIGHTS = re.compile(r".*masks?|((loss|sample|token|label)_)?weights?|loss_scale")
_NOT_WEIGHTS = ("attention_mask", "loss_mask", "special_tokens_mask")


def in_own_keys(given: Mapping[str, object]) -> Mapping[str, object]:
    """As in transformers, `shift_labels` takes the place of `labels`."""
    renamed = {}
    for theirs, own in _SAME_MEANING.items():
        if given.get(theirs) is not None and (own == "labels" or given.get(own) is None):
            renamed[own] = given[theirs]
    return {**given, **renamed} if renamed else given


def check_attention_mask(mask: Tensor) -> None:
    if len(other := mask[(mask != 0) & (mask != 1)]):
        fix = (
            "Give sequences' boundaries as cu_seqlens or position_ids"
            if other[0] > 0
            else "For an additive mask, pass mask == 0"
        )
        raise ConfigError(
            f"attention_mask holds {other[0].item():g}. It is 1 on tokens and 0 on padding. {fix}."
        )
    if mask.is_floating_point() and not mask.any():
        raise ConfigError(
            "attention_mask is all 0.0, which may be all padding, or an additive mask with none. "
            "Give booleans or integers: 1 on tokens and 0 on padding."
        )


def check_shifted(input_ids: Tensor, labels: Tensor, has_label: Tensor, sequence: Tensor) -> None:
    """The arguments are flat, and without padding."""
    if not labels[has_label].equal(input_ids[has_label]):
        return
    has_next = has_label[:-1] & (sequence[:-1] == sequence[1:])
    if (labels[:-1] != input_ids[1:])[has_next].any():
        raise ConfigError(
            "labels equal input_ids, as transformers' do, and the model would learn to copy its "
            "input. Shift them, and any loss_mask, so that each position has the next token: "
            "labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=-100)."
        )


def check_unread_keys(
    given: Mapping[str, object], counted: Tensor, *, is_cut: bool, has_default_loss: bool
) -> None:
    """`counted` marks the tokens in the loss, and `is_cut` says whether rows have boundaries."""
    known = _FOR_THE_MODEL + (_FOR_THE_LOSS if has_default_loss else ())
    absent = [key for key in known if given.get(key) is None]
    for key, value in given.items():
        if key in OWN_KEYS or value is None:
            continue
        if hint := did_you_mean(key, absent) or did_you_mean(f"{key}s", absent):
            raise ConfigError(f"it has the key {key!r}, which would be passed over.{hint}")
        if not is_cut and _cuts_rows(key, value, len(counted)):
            raise ConfigError(
                f"its sequences are marked by {key!r}, which would be passed over, so they would "
                "attend to each other. Give cu_seqlens, or position_ids that restart at 0."
            )
        if has_default_loss and "loss_mask" in absent and _changes_weights(key, value, counted):
            raise ConfigError(
                f"it has {key!r}, which the default loss would pass over. Give it as loss_mask, "
                "shifted as the labels are, or leave it out."
            )


def _cuts_rows(key: str, value: object, rows: int) -> bool:
    if key == "seq_idx":
        return isinstance(value, Tensor) and bool(value.diff().any())
    if key in ("seq_lengths", "seq_lens"):
        return _count(value) > rows
    return key in ("packed_seq_params", "cu_seqlens_padded", "cu_seq_lens")


def _count(value: object) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_count, value))
    return value.numel() if isinstance(value, Tensor) else 1


def _changes_weights(key: str, value: object, counted: Tensor) -> bool:
    """A mask that holds all counted tokens, shifted or not, only repeats the labels' -100."""
    if key in _NOT_WEIGHTS or not _WEIGHTS.fullmatch(str(key)):
        return False
    if not isinstance(value, Tensor):
        return isinstance(value, list)
    ones = value.cpu() == 1
    if ones.shape != counted.shape:
        return not ones.all()
    if "pad" in key:  # true on the padding
        return bool(ones[counted].any() and not ones[counted].all())
    shifted = torch.nn.functional.pad(ones[:, 1:], (0, 1), value=True)
    return not (ones[counted].all() or shifted[counted].all())
