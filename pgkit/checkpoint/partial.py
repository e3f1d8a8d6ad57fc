"""Resume a torch scheduler whose optimizer has gained parameter groups since the save."""

from collections.abc import Sequence


def with_new_groups(saved: object, own: object, was_saved: Sequence[bool]) -> object:
    """A torch scheduler's saved state, with the new parameter groups' entries in its lists."""
    if type(saved) is dict and type(own) is dict:
        return {name: with_new_groups(v, own.get(name), was_saved) for name, v in saved.items()}
    if not (isinstance(saved, list) and isinstance(own, list)):
        return saved
    if len(saved) == len(own):  # the schedulers in a chain, for one
        return [with_new_groups(*pair, was_saved) for pair in zip(saved, own, strict=True)]
    if (len(saved), len(own)) != (sum(was_saved), len(was_saved)):
        return saved
    entries = iter(saved)
    return [next(entries) if old else entry for entry, old in zip(own, was_saved, strict=True)]
