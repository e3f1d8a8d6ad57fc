"""Which keys of a checkpoint no member takes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from torch.distributed.checkpoint import TensorStorageMetadata

from pgkit.checkpoint.storage.keys import is_optimizer_key
from pgkit.tensors.stacks import Stacks

Held = dict[str, set[tuple[int, ...]]]  # for each stored key, which of its layers or experts


def unexpected_keys(
    stored: Mapping[str, TensorStorageMetadata], members: Iterable[Held]
) -> list[str]:
    """Whole keys, and the layers of a key that are in the model but lack that weight."""
    held: Held = defaultdict(set)
    for member in members:
        for key, indexes in member.items():
            held[key] |= indexes
    counts = {key: tuple(stored[key].size[: len(min(indexes))]) for key, indexes in held.items()}
    stacks = Stacks()
    for key, indexes in held.items():
        for index in indexes:
            stacks.add(key, counts[key], index)
    found = [key for key in stored.keys() - held.keys() if not is_optimizer_key(key, stored)]
    for key, indexes in held.items():
        others = {tuple(c.offsets[: len(counts[key])]) for c in stored[key].chunks} - indexes
        found += [f"{key}{list(index)}" for index in others if stacks.has(key, counts[key], index)]
    return sorted(found)
