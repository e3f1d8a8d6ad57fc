"""Which seed each stream of each rank starts from."""

import hashlib

from pgkit.layout import Layout

STREAMS = ("default", "host", "data-parallel", "tensor-parallel", "expert")

_ODD = 0x9E3779B97F4A7C15  # multiplying by an odd number permutes the low 32 bits, and all 64


def derive_seed(*parts: int | str) -> int:
    """A 64-bit seed that depends on every part, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def stream_seeds(
    layout: Layout, rank: int, seed: int, iteration: int = 0, vary_across_replicas: bool = False
) -> dict[str, int]:
    """Two ranks get the same seed for a stream exactly when they must draw the same numbers.

    Distinct streams are numbered, not hashed, so they cannot collide: not even in the low 32
    bits, which are all that torch's CPU generator uses.
    """
    at = layout.coords(rank)
    dense = expert = at.pp
    if vary_across_replicas:
        dense = (dense * layout.dp + at.dp) * layout.cp + at.cp
        expert = expert * layout.expt_dp + at.expt_dp
    numbers = {
        "tensor-parallel": dense * layout.tp + at.tp,
        "expert": (expert * layout.ep + at.ep) * layout.expt_tp + at.expt_tp,
    }
    base = derive_seed(seed, iteration)
    return {
        name: (base + _ODD * (numbers.get(name, dense) * len(STREAMS) + kind)) % 2**64
        for kind, name in enumerate(STREAMS)
    }
