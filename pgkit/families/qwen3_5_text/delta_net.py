"""Megatron's gated delta net, without `fla`, for packed sequences and context parallelism."""

import copy
import functools
import math
import sys
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.ssm import gated_delta_net as stock
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import conv1d, rms_norm, softplus
from torch.utils.checkpoint import checkpoint

from pgkit.errors import ConfigError
from pgkit.kernels.segments import TreeSegment, along_segments
from pgkit.kernels.zigzag import context_places
from pgkit.models.layers.attention import packed_lengths, packed_tree
from pgkit.upstream.bindings import Change, temporarily
from pgkit.upstream.megatron.versions import MEGATRON
from pgkit.upstream.patches import Scope, patch
from pgkit.upstream.torch.copies import to_device

_CHUNK, _SEGMENT, _EPSILON = 64, 512, 1e-6
_ALL = slice(None)
_Carried = tuple[Tensor, Tensor]  # the convolution's last inputs, and the rule's state


@patch("glue", Scope.BUILD, ".ssm.gated_delta_net:HAVE_FLA")
def delta_net_without_fla() -> list[Change]:
    """Lets Megatron build a gated delta net without `fla`, which pgkit's subclass does not need."""
    return [(sys.modules[stock.GatedDeltaNet.__init__.__module__], {"HAVE_FLA": True})]


class DeltaNet(stock.GatedDeltaNet):  # type: ignore[misc]
    """Under context parallelism, each rank has the whole row for its share of the heads."""

    shares_prefixes = True

    def __init__(self, config: Any, *args: object, **kwargs: object) -> None:
        built_with = copy.copy(config)
        built_with.gdn_kernel_backend = "torch"
        built_with.deterministic_mode |= MEGATRON == (0, 19)  # its name for that backend
        kwargs.pop("cp_comm_type", None)
        with delta_net_without_fla():
            super().__init__(built_with, *args, **kwargs)
        self.config, tp = config, self.pg_collection.tp
        self.out_norm = NormOfOwnHeads(self.value_head_dim, config.layernorm_epsilon, tp)

    def _validate_runtime_cp_size(self, cp_size: int) -> None:
        """Newer Megatron needs CP to divide the heads, and `_shares` does not."""

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        *,
        packed_seq_params: PackedSeqParams | None = None,
        inference_context: object = None,
        **unused: object,
    ) -> object:
        if inference_context is not None:
            raise ConfigError("A gated delta net keeps no cache. Call it on the whole sequence.")
        projected, cp = self.in_proj(hidden_states)[0], self.pg_collection.cp
        lengths = [len(projected) * cp.size()]
        if packed_seq_params is not None:
            lengths = packed_lengths(packed_seq_params)
        tree = packed_tree(packed_seq_params)
        segments = tree.segments if tree else [TreeSegment(length, None) for length in lengths]
        if cp.size() == 1:
            return self.out_proj(along_segments(projected, segments, self._mix, None, dim=0))
        held = to_device(context_places(lengths, cp.size()).flatten(), projected.device)
        heads, channels, features = (to_device(x, held.device) for x in self._shares(cp.size()))
        whole = tensor_parallel.all_to_all(cp, projected[..., features].movedim(2, 0))
        whole = whole.flatten(0, 1)[held.argsort()]

        def convolve(mixed: Tensor) -> Tensor:
            weight = self.conv1d.weight[channels[cp.rank()]]
            return conv1d(mixed, weight, padding=self.conv1d.padding, groups=len(weight))

        # The module is still called, since DDP waits there for an overlapped gather of its weight.
        with temporarily(self.conv1d, forward=convolve):
            mix = functools.partial(self._mix, own=heads[cp.rank()])
            output = along_segments(whole, segments, mix, None, dim=0)
        by_rank = tensor_parallel.all_to_all(cp, output[held]).chunk(cp.size())
        return self.out_proj(
            torch.cat(by_rank, dim=-1)[..., : self.v_dim // self.tp_size].contiguous()
        )

    def _shares(self, ranks: int) -> tuple[Tensor, Tensor, Tensor]:
        """A row for each CP rank: its value heads, `conv1d`'s channels and `in_proj`'s features.

        All get equally many heads. Spare places repeat the first, and their outputs are dropped.
        A key head goes to every rank that has one of its value heads.
        """
        count, group = len(self.A_log), self.num_value_heads // self.num_key_heads
        heads = torch.arange(math.ceil(count / ranks) * ranks).view(ranks, -1) % count
        key_heads = heads[:, :: math.gcd(heads.size(1), group)] // group
        keys = (key_heads, count // group, self.key_head_dim)
        values, scalars = (heads, count, self.value_head_dim), (heads, count, 1)
        start, sections = 0, []
        for own, total, size in (keys, keys, values, values, scalars, scalars):
            sections.append((start + own[..., None] * size + torch.arange(size)).flatten(1))
            start += total * size
        return heads, torch.cat(sections[:3], dim=1), torch.cat(sections, dim=1)

    def _mix(
        self, projected: Tensor, carried: _Carried | None, own: Tensor | slice = _ALL
    ) -> tuple[Tensor, _Carried | None]:
        """One sequence in each row, as [sequence, batch, the features of the heads `own`]."""
        a_log, dt_bias = self.A_log[own], self.dt_bias[own]
        heads, values = len(a_log), len(a_log) * self.value_head_dim
        keys = projected.size(-1) // 2 - values - heads
        sections = [2 * keys + values, values, heads, heads]
        mixed, gate, beta, alpha = projected.transpose(0, 1).split(sections, dim=-1)
        state = None
        if carried is not None:
            mixed, state = torch.cat([carried[0], mixed], dim=1), carried[1]
        last, end = mixed[:, -self.conv1d.kernel_size[0] :], mixed.size(1)
        mixed = self.act_fn(self.conv1d(mixed.mT)[..., end - len(projected) : end]).mT
        query, key, value = mixed.split([keys, keys, values], dim=-1)

        def unit(vectors: Tensor) -> Tensor:
            each = vectors.unflatten(-1, (-1, self.key_head_dim)).float()
            each = each * (each.square().sum(-1, keepdim=True) + _EPSILON).rsqrt()
            return torch.repeat_interleave(each.type_as(vectors), heads // each.size(2), dim=2)

        inputs = (unit(query), unit(key), value.unflatten(-1, (heads, -1)).contiguous())
        decay = -a_log.float().exp() * softplus(alpha.float() + dt_bias)
        if stock.HAVE_FLA and projected.is_cuda and projected.itemsize == 2:
            output, state = stock.chunk_gated_delta_rule(
                *inputs, g=decay, beta=beta.sigmoid(), initial_state=state, output_final_state=True
            )
        else:
            output, state = _in_segments(state, *inputs, decay, beta.sigmoid())
        gated: Tensor = self.out_norm(output).flatten(-2) * self.act_fn(gate.float())
        return gated.type_as(projected).transpose(0, 1), (last, state)


class NormOfOwnHeads(torch.nn.Module):
    """One weight for all heads, of which each TP rank has its own. It gives fp32."""

    sums_its_gradient = True  # so the patch that sums it for Megatron's own norm leaves it alone

    def __init__(self, size: int, eps: float, tp: ProcessGroup) -> None:
        super().__init__()
        self.eps, self.weight, self.tp_group = eps, torch.nn.Parameter(torch.ones(size)), tp

    def forward(self, heads: Tensor) -> Tensor:
        weight = tensor_parallel.copy_to_tensor_model_parallel_region(self.weight, self.tp_group)
        return rms_norm(heads.float(), weight.shape, weight.float(), self.eps)


def _in_segments(state: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Megatron's rule keeps kilobytes for each token and head, so long sequences recompute it."""
    if inputs[0].size(1) <= _SEGMENT:
        return _delta_rule(state, *inputs)
    outputs = []
    for segment in zip(*(each.split(_SEGMENT, dim=1) for each in inputs), strict=True):
        output, state = checkpoint(
            _delta_rule, state, *segment, use_reentrant=False, preserve_rng_state=False
        )
        outputs.append(output)
    return torch.cat(outputs, dim=1), state


def _delta_rule(state: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """From queries, keys, values, decays and write strengths, the output and the next state."""
    size = min(_CHUNK, inputs[0].size(1))
    output, state_after = stock.torch_chunk_gated_delta_rule(
        *inputs, chunk_size=size, initial_state=state, output_final_state=True
    )
    return output, state_after
