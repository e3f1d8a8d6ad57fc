"""Which weights travel together, and who sends each part. Pure."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

from pgkit.errors import ConfigError, listed
from pgkit.families.weights import Weight
from pgkit.hf.gathering import NamedBox, Senders, first_holders


def batches(
    weights: Iterable[Weight], most: int, size: Callable[[Weight], int] = attrgetter("numel")
) -> list[list[Weight]]:
    """Runs of weights whose sizes add up to `most` or less. A larger weight is alone in its run."""
    runs: list[list[Weight]] = []
    room = 0
    for weight in weights:
        if size(weight) > room:
            runs.append([])
            room = most
        runs[-1].append(weight)
        room -= size(weight)
    return runs


def senders(weights: Sequence[Weight], held: Sequence[Sequence[NamedBox]]) -> Senders:
    """For each weight, its boxes and the first holder of each. `held` has each rank's parts."""
    chosen = first_holders(weights, held)
    if lacking := [weight.name for weight in weights if weight.name not in chosen]:
        raise ConfigError(
            f"The model does not hold all of {listed(lacking, 4)}. Pass all its chunks, and the "
            "config that it was built from."
        )
    return chosen
