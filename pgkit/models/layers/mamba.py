"""Megatron's Mamba mixer, on torch's operations where mamba-ssm and causal-conv1d are absent."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import rms_norm

from pgkit.errors import ConfigError
from pgkit.kernels.mamba import split_conv1d_scan
from pgkit.kernels.zigzag import positions_on_rank
from pgkit.models.layers.attention import number_samples, packed_tree
from pgkit.models.layers.tree import Tree
from pgkit.upstream.bindings import temporarily
from pgkit.upstream.megatron.mamba import mamba_kernels, mamba_mixer, mixer_without_mamba_ssm
from pgkit.upstream.torch.copies import to_device

_HAS_KERNELS = mamba_mixer.HAVE_MAMBA_SSM and mamba_mixer.causal_conv1d_fn is not None


class Mixer(mamba_mixer.MambaMixer):  # type: ignore[misc]
    """Under context parallelism, Megatron gives each rank the whole row for some of the heads."""

    shares_prefixes = True

    def __init__(self, *args: object, **kwargs: object) -> None:
        with mixer_without_mamba_ssm(GroupedNorm):
            super().__init__(*args, **kwargs)
        if self.rmsnorm:  # Megatron's has 1e-5 under any config
            self.norm.eps, self.norm.tp_group = self.config.layernorm_epsilon, self.tp_group

    def forward(
        self,
        hidden_states: Tensor,
        inference_context: object = None,
        *,
        packed_seq_params: PackedSeqParams | None = None,
        **options: object,
    ) -> object:
        if inference_context is not None or options.get("inference_params") is not None:
            raise ConfigError("This Mamba mixer keeps no cache. Call it on the whole sequence.")
        if packed_seq_params is not None and getattr(packed_seq_params, "seq_idx", None) is None:
            number_samples(packed_seq_params := copy.copy(packed_seq_params))
        scan = _scan(packed_tree(packed_seq_params), fused=_HAS_KERNELS and hidden_states.is_cuda)
        with mamba_kernels(scan, _tokens_of_rank):
            return super().forward(hidden_states, packed_seq_params=packed_seq_params, **options)

    def _ssm_training(self, *args: object, **kwargs: object) -> object:
        """Older Megatron reads `conv1d`'s weights and never calls it. But DDP waits in that call
        for an overlapped gather of them."""
        if isinstance(conv := getattr(self, "conv1d", None), torch.nn.Module):
            with temporarily(conv, forward=lambda: None):
                conv()
        return super()._ssm_training(*args, **kwargs)


def _scan(tree: Tree | None, *, fused: bool) -> Callable[..., Tensor] | None:
    """What takes the place of mamba-ssm's scan, if anything does."""
    if not fused:
        return functools.partial(split_conv1d_scan, tree=tree.segments if tree else ())
    if tree is None:
        return None
    return functools.partial(_on_whole_samples, mamba_mixer.mamba_split_conv1d_scan_combined, tree)


def _on_whole_samples(
    scan: Callable[..., Tensor], tree: Tree, projected: Tensor, *weights: Tensor, **options: object
) -> Tensor:
    """mamba-ssm's convolution takes no state, so this one operation repeats the prefixes."""
    lengths = torch.tensor([len(path) for path in tree.paths])
    skipped = torch.tensor([branch.first for branch in tree.branches])
    own = torch.arange(tree.starts[-1]) + skipped.cumsum(0).repeat_interleave(lengths - skipped)
    samples = torch.arange(len(lengths), dtype=torch.int32).repeat_interleave(lengths)[None]
    places, own, samples = (
        to_device(each, projected.device) for each in (torch.cat(tree.paths), own, samples)
    )
    whole = scan(projected.index_select(1, places), *weights, **options | {"seq_idx": samples})
    return whole.index_select(1, own)


class GroupedNorm(torch.nn.Module):
    """An RMS norm over each group of heads. TP splits its weight."""

    tp_group: ProcessGroup

    def __init__(
        self, size: int, eps: float, group_size: int, norm_before_gate: bool, **placement: Any
    ) -> None:
        super().__init__()
        self.eps, self.group_size = eps, group_size
        self.weight = torch.nn.Parameter(torch.ones(size, **placement))

    def forward(self, hidden: Tensor) -> Tensor:
        groups = hidden.float().unflatten(-1, (-1, self.group_size))
        normed = rms_norm(groups, [self.group_size], eps=self.eps).flatten(-2)
        return (normed * self.weight).type_as(hidden)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: object = (), metadata: Any = None
    ) -> object:
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        return make_sharded_tensors_for_checkpoint(
            {"weight": self.weight}, prefix, {"weight": 0}, sharded_offsets, **groups
        )


def _tokens_of_rank(bounds: Tensor, tokens: int, size: int, rank: int) -> Tensor:
    """Transformer Engine's `thd_get_partitioned_indices`."""
    sample, position = positions_on_rank(bounds, tokens // size, size, rank)
    return bounds[sample] + position
