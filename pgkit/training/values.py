"""What a model gives for each token."""

from collections.abc import Callable

import attrs
from torch import Tensor


@attrs.frozen(eq=False)
class TokenValues:
    """A microbatch's values, when `entropy` or `routing` is asked for. What was not is `None`.

    Attributes:
        log_probs: [batch, sequence]: each label's log-probability, or what `output_fn` gave.
        entropy: [batch, sequence]: of the distribution that the label is scored by, in nats. Like
            `log_probs`, it is 0 on padding and where the label is -100.
        routed_experts: [batch, sequence, MoE layers, top k]: each token's experts. It is -1 on
            padding.
    """

    log_probs: Tensor
    entropy: Tensor | None = None
    routed_experts: Tensor | None = None


def map_values(
    change: Callable[[Tensor], Tensor], values: Tensor | TokenValues
) -> Tensor | TokenValues:
    if isinstance(values, Tensor):
        return change(values)
    fields = attrs.astuple(values, recurse=False)
    return TokenValues(change(fields[0]), *(None if f is None else change(f) for f in fields[1:]))
