"""The least version of Transformer Engine that each choice needs.

A version is the first that also takes packed rows, since a step packs any microbatch with padding.
"""

from collections.abc import Iterable

from megatron.core import utils

from pgkit.errors import ConfigError

LEAST_VERSIONS = {
    "moe_grouped_gemm": "1.9",
    "apply_rope_fusion": "1.12",
    "moe_permute_fusion": "2.1",
    "moe_router_fusion": "2.7",
    "qk_clip": "2.9",
    "log_max_attention_logit": "2.9",
    "softmax_type": "2.12",
    "attn_logit_softcapping": "2.21",
    "cp_comm_type='a2a'": "2.10",
    "cp_comm_type='all_gather'": "2.18",
    "latent attention under CP": "2.5",
    "latent attention with cp_comm_type='a2a'": "2.15",
}
FUSIONS = ("apply_rope_fusion", "moe_permute_fusion", "moe_router_fusion")


def missing_version(choice: str) -> str | None:
    """The version that a choice needs and the installed one, in words, if that is older."""
    least, installed = LEAST_VERSIONS.get(choice), utils.get_te_version()
    if least is None or installed is None or utils.is_te_min_version(least):
        return None
    return f"Transformer Engine {least} or later, and {installed} is installed"


def require_versions(choices: Iterable[str]) -> None:
    for choice in choices:
        if version := missing_version(choice):
            raise ConfigError(f"{choice} needs {version}. Upgrade it, or leave the setting out.")
