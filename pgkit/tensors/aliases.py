"""Weights that Megatron's layers name differently with Transformer Engine and without.

Its MoE layer has no linear to fuse the norm with, so the norm keeps its own name. torch's layers
always use the fused name, which is the canonical one here.
"""

import re
from collections.abc import Iterable

_UNFUSED_NORM = re.compile(r"(?<![^.])pre_mlp_layernorm\.(?=(weight|bias)\b)")


def canonical_key(key: str) -> str:
    """The same for a weight's two names, with any prefix such as the optimizer's, or any suffix."""
    return _UNFUSED_NORM.sub("mlp.linear_fc1.layer_norm_", key)


def canonical_keys(keys: Iterable[str]) -> dict[str, str]:
    """Each of one model's keys, and its canonical key. A layer with both norms keeps both names."""
    canonical = {key: canonical_key(key) for key in set(keys)}
    return {key: key if name in canonical else name for key, name in canonical.items()}


def match_keys(own: Iterable[str], stored: Iterable[str]) -> dict[str, str]:
    """For each of `own` that is among `stored` under either name, the name that it has there."""
    theirs = canonical_keys(stored)
    by_canonical = {name: key for key, name in theirs.items()}
    ours = canonical_keys(own)
    matches = {key: key if key in theirs else by_canonical.get(name) for key, name in ours.items()}
    # An alias never takes what is stored for another of `own`.
    return {key: to for key, to in matches.items() if to and (to == key or to not in ours)}
