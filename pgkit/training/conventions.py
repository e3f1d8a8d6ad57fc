"""Microbatches that were made for another library: read those that can be, and refuse the rest.

Keys that pgkit does not know are the user's own, so only those are refused whose being passed over
would change what is trained.
"""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from pgkit.errors import ConfigError, did_you_mean
from pgkit.upstream.torch.copies import is_dense

IGNORED_LABEL = -100
SHARE_PREFIXES = "share_prefixes"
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


def may_be_read(key: object, value: Tensor) -> bool:
    """Whether a check may look at its values. That is not so for an image, or for `loss_fn`'s."""
    marks_tokens = not value.is_floating_point() or bool(_WEIGHTS.fullmatch(str(key)))
    return is_dense(value) and (key in OWN_KEYS or (marks_tokens and value.dim() <= 2))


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


def shifted_labels(
    input_ids: Tensor, labels: Tensor, sequence: Tensor, *, may_shift: bool
) -> Tensor:
    """Each position's next token, also from labels that equal the inputs, as transformers' do.

    The tensors are flat, and without padding.
    """
    has_label, continues = labels != IGNORED_LABEL, sequence[:-1] == sequence[1:]
    if not labels[has_label].equal(input_ids[has_label]):
        return labels
    has_next = has_label[:-1] & continues
    are_unshifted = bool((labels[:-1] != input_ids[1:])[has_next].any())
    if are_unshifted and may_shift:
        following = labels[1:].where(continues, IGNORED_LABEL)
        return torch.nn.functional.pad(following, (0, 1), value=IGNORED_LABEL)
    only_on_last_tokens = not has_next.any() and (has_label[1:] & continues).any()
    if are_unshifted or only_on_last_tokens:
        raise ConfigError(
            "labels equal input_ids, as transformers' do, and here it is unclear which position "
            "each value is for. Give shift_labels, in which each position has the next token, "
            "such as torch.nn.functional.pad(labels[..., 1:], (0, 1), value=-100). Line up any "
            "loss_mask with those."
        )
    return labels


def check_unread_keys(
    given: Mapping[str, object], counted: Tensor, sequence: Tensor, *, has_default_loss: bool
) -> None:
    """`counted` marks the tokens in the loss. `sequence` numbers them, with -1 on padding."""
    known = _FOR_THE_MODEL + (_FOR_THE_LOSS if has_default_loss else ())
    absent = [key for key in known if given.get(key) is None]
    for key, value in given.items():
        if key in OWN_KEYS or value is None:
            continue
        if hint := did_you_mean(key, absent) or did_you_mean(f"{key}s", absent):
            raise ConfigError(f"it has the key {key!r}, which would be passed over.{hint}")
        if _cuts_further(key, value, sequence):
            raise ConfigError(
                f"its sequences are marked by {key!r}, which would be passed over, so they would "
                "attend to each other. Give cu_seqlens, or position_ids that restart at 0."
            )
        if has_default_loss and "loss_mask" in absent and _changes_weights(key, value, counted):
            raise ConfigError(
                f"it has {key!r}, which the default loss would pass over. Give it as loss_mask, "
                "shifted as the labels are, or leave it out."
            )


def _cuts_further(key: str, value: object, sequence: Tensor) -> bool:
    """Whether it marks boundaries that pgkit's own keys do not."""
    if isinstance(value, Tensor) and value.shape == sequence.shape:
        within = (sequence.diff() == 0) & (sequence[:, 1:] >= 0)
        return key == "seq_idx" and bool(value.cpu().diff()[within].any())
    if key in ("seq_lengths", "seq_lens"):
        return _count(value) > max(len(sequence), len(sequence[sequence >= 0].unique()))
    if key in ("packed_seq_params", "cu_seqlens_padded", "cu_seq_lens"):
        return len(sequence[sequence >= 0].unique()) <= len(sequence)
    return False


def _count(value: object) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_count, value))
    return value.numel() if isinstance(value, Tensor) else 1


def _changes_weights(key: str, value: object, counted: Tensor) -> bool:
    """A mask that holds all counted tokens, shifted or not, only repeats the labels' -100."""
    if key in _NOT_WEIGHTS or not _WEIGHTS.fullmatch(str(key)):
        return False
    try:
        ones = torch.as_tensor(value).cpu() == 1
    except (TypeError, ValueError, RuntimeError):  # text, or lists of several lengths
        return isinstance(value, list)
    if ones.shape != counted.shape:  # a mask of some of the tokens leaves out the rest
        return ones.numel() > len(counted) or not ones.all()
    if "pad" in key:  # true on the padding
        return bool(ones[counted].any() and not ones[counted].all())
    shifted = torch.nn.functional.pad(ones[:, 1:], (0, 1), value=True)
    return not (ones[counted].all() or shifted[counted].all())
