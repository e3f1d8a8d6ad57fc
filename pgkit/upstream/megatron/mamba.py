"""Where Megatron's hybrid layers name mamba-ssm, Triton and Transformer Engine.

Those modules are slow to import, so this one is imported only when a hybrid is built.
"""

import sys
from collections.abc import Callable
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import Any

from pgkit.upstream.bindings import Change
from pgkit.upstream.megatron.versions import MEGATRON
from pgkit.upstream.patches import Scope, editing, find, patch, under

_MIXER, _EXCHANGE = ".ssm.mamba_mixer", ".ssm.mamba_context_parallel"
_SCAN, _CHECK = "mamba_split_conv1d_scan_combined", "_check_mamba_sequence_packing_support"
_STACKS = (".models.hybrid.hybrid_block", ".ssm.mamba_block")
_FOR_GENERATION = "megatron.core.inference.contexts.attention_context.triton.tensor_ops"


@editing("glue", Scope.CALL, before=(0, 17))
def import_mixer_without_triton() -> None:
    """Imports Megatron's Mamba mixer where Triton is absent, with an empty module in the place of
    its kernels for generation."""
    if find_spec("triton") or _FOR_GENERATION in sys.modules:
        return
    empty = sys.modules[_FOR_GENERATION] = ModuleType(_FOR_GENERATION)
    vars(empty).update(tensor_get_slice_after=None, tensor_masked_update=None, tensor_merge=None)
    try:
        find(_MIXER)
    finally:
        del sys.modules[_FOR_GENERATION]


import_mixer_without_triton()
mamba_mixer: Any = find(_MIXER)


@patch("glue", Scope.BUILD, *under(f"{_MIXER}:", "HAVE_MAMBA_SSM", "ExtendedRMSNorm"))
def mixer_without_mamba_ssm(norm: type) -> list[Change]:
    """Lets Megatron build a Mamba mixer without mamba-ssm, with a norm in plain torch."""
    return [(mamba_mixer, {"HAVE_MAMBA_SSM": True, "ExtendedRMSNorm": norm})]


@patch(
    "glue",
    Scope.STEP,
    f"{_MIXER}:{_CHECK}",
    *under(f"{_EXCHANGE}:", "tex", "is_te_min_version"),
    uses=(f"{_MIXER}:MambaMixer._ssm_training",),
    adds=(f"{_MIXER}:{_SCAN}",),
)
def mamba_kernels(scan: object, tokens_of_rank: Callable[..., object]) -> list[Change]:
    """Gives pgkit's Mamba mixer a scan in plain torch where mamba-ssm's cannot run, and the order
    of a packed row's tokens under CP, for which Megatron asks Transformer Engine."""
    kernels = SimpleNamespace(thd_get_partitioned_indices=tokens_of_rank)
    return [
        (mamba_mixer, {_SCAN: scan, _CHECK: lambda **_: (True, None)} if scan else {}),
        (find(_EXCHANGE), {"tex": kernels, "is_te_min_version": lambda version: True}),
    ]


@patch("glue", Scope.BUILD, where_present=tuple(f"{name}:TENorm" for name in _STACKS))
def final_norm_of_hybrid(norm: object) -> list[Change]:
    """Ends a hybrid's stack in the norm that its layers have. Before 0.21, Megatron always takes
    Transformer Engine's."""
    return [(find(_STACKS[MEGATRON < (0, 18)]), {"TENorm": norm})]
