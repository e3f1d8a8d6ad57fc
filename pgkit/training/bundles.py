"""The samples that `pack` keeps in one row."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral

from torch import Tensor

from pgkit.errors import ConfigError, did_you_mean, listed


def kept_together(
    columns: Mapping[str, Sequence[object]],
    key: object,
    size_of: Callable[[list[int]], int],
    budget: int,
) -> list[list[int]]:
    """The indices of the samples that have each value under `key`, in the order of first use."""
    if not isinstance(key, str):
        raise ConfigError(f"keep_together={key!r:.80} is not a key. Name one of the samples' keys.")
    if columns["input_ids"] and key not in columns:
        raise ConfigError(
            f"keep_together={key!r}, and the samples have only {list(columns)}."
            f"{did_you_mean(key, list(map(str, columns)))} Give each sample that key."
        )
    sharing: dict[object, list[int]] = {}
    for number, value in enumerate(columns.get(key, ())):
        label = value.item() if isinstance(value, Tensor) and not value.dim() else value
        if isinstance(label, bool) or not isinstance(label, Integral | str):
            raise ConfigError(
                f"Sample {number}'s {key} is {label!r:.80}. For keep_together, give each sample "
                "an integer or a string, which those of one row share."
            )
        sharing.setdefault(label, []).append(number)
    for label, numbers in sharing.items():
        if (total := size_of(numbers)) > budget:
            raise ConfigError(
                f"Samples {listed(numbers)} have {key}={label!r:.80} and {total} tokens together, "
                f"and max_tokens={budget}. Raise max_tokens, or shorten the samples."
            )
    return list(sharing.values())
