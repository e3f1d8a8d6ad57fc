"""Megatron's optimizer for a model on a collection."""

import contextlib
import functools
import weakref
from collections.abc import Iterator

import torch
from megatron.core.optimizer import ChainedOptimizer, OptimizerConfig

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collection import members_of, require_roles
from pgkit.collections.collective import Collective
from pgkit.collections.failures import failing_together
from pgkit.collections.resolve import collection_to_tell, resolve_collection
from pgkit.models.parts import Parts
from pgkit.models.record import extensions_of, record_of, require_trainable
from pgkit.protocols import Chunk, Model
from pgkit.training import building, configs
from pgkit.training.chained import UnanimousOptimizer
from pgkit.training.config_reading import naming_settings
from pgkit.training.muon import MUON_NAMES, muon_parts, prepare_for_muon, require_same_form
from pgkit.training.parts.optimizer import joint_optimizer
from pgkit.training.precision_aware import checking_config, with_its_adam
from pgkit.training.refused_optimizer import check_optimizer_fits
from pgkit.upstream.megatron import ddp_settings
from pgkit.upstream.megatron.hybrid import OFFLOADS_ONLY_PRECISION_AWARE
from pgkit.upstream.megatron.optimizers import fuse_adam


def get_optimizer(
    model: Model | Parts, optimizer_config: object, *, groups: ProcessGroupCollection | None = None
) -> ChainedOptimizer:
    """Megatron's optimizer for `model`. All members call it.

    Precision and `overlap_param_gather` follow the model, whatever the config says. Each parameter
    group starts with the rate and weight decay that a constant scheduler would give it.

    Args:
        model: Chunks in DDP, from `get_model` or `wrap_model`, or a `MultimodalModel`.
        optimizer_config: An `OptimizerConfig`, or what `init_megatron_optim_config` takes.
        groups: The model's collection.

    Raises:
        ConfigError: On every member, if any has a setting that is invalid or not supported.
    """
    if isinstance(model, Parts):
        return joint_optimizer(model, optimizer_config, groups, get_optimizer)
    given, groups = groups, collection_to_tell(groups, model)
    require_roles(groups, "mp", "tp_ep_pp", "intra_dist_opt", "tp_cp")
    with groups.activate():
        with Collective.of(groups).checking("make an optimizer"):
            resolve_collection(given, model)
            chunks = require_trainable(model)
            config = _config_for(chunks, optimizer_config, groups)
        require_same_form(config, groups)
        with (
            failing_together(groups, "make an optimizer"),
            naming_settings(OptimizerConfig, vars(config)),
            ddp_settings.restoring_reduce_scatter(),
            checking_config(vars(config)),
            with_its_adam(vars(config)),
        ):
            build = muon_parts if config.optimizer in MUON_NAMES else building.optimizer_parts
            parts = build(config, chunks, groups)
    check_for_nan = chunks[0].ddp_config.check_for_nan_in_grad
    members = members_of(groups).group()
    activate = functools.partial(_activated, groups, config)
    optimizer = UnanimousOptimizer(parts, members, groups.device, check_for_nan, activate)
    if check_for_nan:
        for chunk in chunks:
            ddp_settings.leave_nan_check_to_the_optimizer(chunk)
    building.count_experts_over_expert_tp(optimizer, groups)
    building.apply_group_settings(optimizer)
    fuse_adam(optimizer)
    for chunk in chunks:
        record_of(chunk).optimizers.append(weakref.ref(optimizer))
    for extension in extensions_of(chunks):
        extension.watch(optimizer)
    return optimizer


@contextlib.contextmanager
def _activated(groups: ProcessGroupCollection, config: OptimizerConfig) -> Iterator[None]:
    with groups.activate(), with_its_adam(vars(config)):
        yield


def _config_for(
    chunks: list[Chunk], given: object, groups: ProcessGroupCollection
) -> OptimizerConfig:
    trained, ddp = chunks[0].config, chunks[0].ddp_config
    dtype = torch.float16 if trained.fp16 else torch.bfloat16 if trained.bf16 else torch.float32
    config = configs.optimizer_config(given, dtype, distributed=ddp.use_distributed_optimizer)
    config.fp16, config.bf16, config.params_dtype = trained.fp16, trained.bf16, dtype
    config.overlap_param_gather = ddp.overlap_param_gather
    if config.optimizer in MUON_NAMES:
        prepare_for_muon(config, chunks, groups)
    if config.optimizer_cpu_offload and OFFLOADS_ONLY_PRECISION_AWARE:
        config.use_precision_aware_optimizer = True  # the state is in fp32 all the same
    check_optimizer_fits(config, chunks, groups)
    if hasattr(config, "dsa_indexer_clip_grad"):
        # The model has no indexer, and this would only turn off the checks of the gradient norm.
        config.dsa_indexer_clip_grad = None
    with naming_settings(OptimizerConfig, vars(config)), checking_config(vars(config)):
        building.validate(config)
    return config
