"""Megatron's Muon for a model on a collection, plain or layer-wise."""

import copy
import math
from collections import defaultdict

from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig
from torch import Tensor

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collection import members_of
from pgkit.collections.collective import Collective
from pgkit.errors import ConfigError
from pgkit.protocols import Chunk
from pgkit.refusals import SettingsView, refuse
from pgkit.tensors.model import model_shards
from pgkit.tensors.shard import Shard
from pgkit.training.building import optimizer_parts
from pgkit.training.refused_muon import WITH_MUON
from pgkit.upstream.megatron.ddp_settings import optimizer_instances
from pgkit.upstream.megatron.layer_wise import LayerWiseOptimizer, reduce_whole_gradients
from pgkit.upstream.megatron.muon import is_split_over_expert_tp, mark_split_axes

MUON_NAMES = ("muon", "dist_muon")
_FORMS = ("Adam or SGD", "plain Muon", "layer-wise Muon")


def prepare_for_muon(
    config: OptimizerConfig, chunks: list[Chunk], groups: ProcessGroupCollection
) -> None:
    """Refuse what Muon cannot do, and mark how the matrices are split. It does not communicate."""
    matrices: dict[Tensor, str] = {
        parameter: name
        for chunk in chunks
        for name, parameter in chunk.named_parameters()
        if parameter.requires_grad and parameter.dim() == 2
    }
    sizes = {
        parameter: (groups.expt_tp if is_split_over_expert_tp(name) else groups.tp).size()
        for parameter, name in matrices.items()
    }
    ddp = chunks[0].ddp_config
    settings = SettingsView(
        config,
        model=SettingsView(chunks[0].config),
        is_layer_wise=_is_layer_wise(config),
        optimizer_instances=optimizer_instances(groups),
        reduce_scatter_with_fp32_accumulation=ddp.reduce_scatter_with_fp32_accumulation,
        splits_matrices=any(size > 1 for size in sizes.values()),
        trains_qkv=any("linear_qkv.weight" in name for name in matrices.values()),
    )
    refuse(WITH_MUON, settings)
    shards_of: dict[Tensor, list[Shard]] = defaultdict(list)
    for shard in model_shards(chunks, groups) if settings.splits_matrices else ():
        if sizes.get(shard.owner, 1) > 1 and not shard.padded:  # the vocabulary is Adam's
            shards_of[shard.owner].append(shard)
    mark_split_axes({p: _split_axis(shards, sizes[p]) for p, shards in shards_of.items()})


def _split_axis(shards: list[Shard], ranks: int) -> int:
    """Along which axis `ranks` ranks split the matrix that these are shards of, or -1."""
    first = shards[0]
    wholes = {shard.key: shard.global_shape[shard.stacked_axes :] for shard in shards}
    parts = sum(map(math.prod, wholes.values())) / first.owner.numel()
    if parts == 1:
        return -1
    if parts != ranks:
        raise ConfigError(
            f"{first.key} is split into {parts:g} parts, and Muon would gather it from {ranks} "
            "ranks. Freeze it, or use Adam."
        )
    return int(first.box.shape[-1] == first.owner.size(1) < first.global_shape[-1])


def _is_layer_wise(config: OptimizerConfig) -> bool:
    asked = getattr(config, "use_layer_wise_distributed_optimizer", False)
    return bool(asked or config.use_distributed_optimizer or config.optimizer == "dist_muon")


def require_same_form(config: OptimizerConfig, groups: ProcessGroupCollection) -> None:
    """Members that differ would wait for each other in the first step. All of them call it."""
    form = 1 + _is_layer_wise(config) if config.optimizer in MUON_NAMES else 0
    maxima = Collective.of(groups).maxima("make an optimizer", lambda: [form, -form])
    most, negated = (int(max(each)) for each in maxima)
    if most != -negated:
        raise ConfigError(
            f"Some members ask for {_FORMS[most]} and others for {_FORMS[-negated]}. Give all of "
            "them the same optimizer config."
        )


def muon_parts(
    config: OptimizerConfig, chunks: list[Chunk], groups: ProcessGroupCollection
) -> list[MegatronOptimizer]:
    """The parts of the chain: Muon for the layers' matrices, and Adam for the rest."""
    if not _is_layer_wise(config):
        return optimizer_parts(config, chunks, groups)
    plain = copy.copy(config)
    plain.optimizer, plain.bf16, plain.layer_wise_param_layout = "muon", False, "padded"
    plain.use_distributed_optimizer = plain.use_layer_wise_distributed_optimizer = False
    parts = optimizer_parts(plain, chunks, groups)
    for part in parts:
        part.config = config
    for chunk in chunks:
        reduce_whole_gradients(chunk)
    return [LayerWiseOptimizer(parts, config, groups, members_of(groups).group())]
