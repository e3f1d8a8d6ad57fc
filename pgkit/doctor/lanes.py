"""The versions that pgkit supports, and those that CI runs. It needs neither torch nor Megatron."""

import attrs

Version = tuple[int, ...]

# For each package, the oldest supported version and the first one that is too new.
SUPPORTED: dict[str, tuple[Version, Version | None]] = {
    "torch": ((2, 10), (2, 17)),
    "megatron-core": ((0, 16, 1), (0, 22)),
    "transformers": ((4, 51), None),
}


@attrs.frozen
class Lane:
    """A CI environment: minors of torch and Megatron. A `short` lane tests only the patches."""

    torch: Version
    megatron: Version
    short: bool = False


LANES = (
    Lane(torch=(2, 13), megatron=(0, 16)),
    Lane(torch=(2, 11), megatron=(0, 17), short=True),
    Lane(torch=(2, 11), megatron=(0, 18), short=True),
    Lane(torch=(2, 11), megatron=(0, 19), short=True),
    Lane(torch=(2, 11), megatron=(0, 20), short=True),
    Lane(torch=(2, 11), megatron=(0, 21)),
    Lane(torch=(2, 16), megatron=(0, 21)),
)
