"""Rebindings and version differences that building a model and its optimizer needs."""

import copy
import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from megatron.core import optimizer as megatron_optimizer
from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_mtp_block_spec,
)
from megatron.core.optimizer import DistributedOptimizer, MegatronOptimizer, OptimizerConfig
from megatron.core.timers import Timers
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from pgkit._core.compat.bindings import Bindings
from pgkit._core.compat.megatron import ddp_settings, fixes
from pgkit._core.compat.megatron.adapted import adapted_spec
from pgkit._core.compat.megatron.attention import TorchAttention
from pgkit._core.compat.megatron.converted import additions_of
from pgkit._core.compat.megatron.model_settings import field_blamed_by
from pgkit._core.compat.megatron.norms import ZeroCenteredNorm
from pgkit._core.compat.megatron.parallel_state import NativeCollection
from pgkit._core.compat.megatron.versions import HAS_TRANSFORMER_ENGINE
from pgkit._core.compat.megatron.wrappers import inner_optimizers
from pgkit._errors import ConfigError, PgkitError

# How Megatron's constructors say no. A RuntimeError may as well be a lost peer or a full GPU.
_REFUSALS = (AssertionError, ValueError, NotImplementedError, ImportError)
_SPLIT_AXIS = (
    (tensor_parallel.ColumnParallelLinear, 0),
    (tensor_parallel.VocabParallelEmbedding, 0),
    (tensor_parallel.RowParallelLinear, 1),
)


def around_gpt_init(
    before: Callable[[TransformerConfig], None], after: Callable[[GPTModel], None]
) -> Bindings:
    """Call `before(config)` and `after(model)` for each `GPTModel` that is made.

    Megatron has no hook between a model's initialisation and its provider's own changes to it.
    Its refusals to build one become `ConfigError`s that name the setting.
    """
    stock = GPTModel.__init__

    @functools.wraps(stock)
    def init(self: object, config: TransformerConfig, *args: object, **kwargs: object) -> None:
        before(config)
        try:
            stock(self, config, *args, **kwargs)
        except Exception as error:
            field = field_blamed_by(error, config)
            if isinstance(error, PgkitError) or not (field or isinstance(error, _REFUSALS)):
                raise
            what = f"a model with {field}={getattr(config, field)!r}" if field else "this model"
            raise ConfigError(f"Megatron cannot build {what}: {error}") from error
        after(self)

    return Bindings((GPTModel, {"__init__": init}))


def stages_built_apart() -> Bindings:
    """`GPTModel.__init__` all-reduces a tied weight, so it waits for a stage that was refused.

    This is for `get_model`, which draws the same weight on both stages afterwards.
    """
    stock = GPTModel.setup_embeddings_and_output_layer

    def setup(self: GPTModel) -> None:
        redrawn = self.config.perform_initialization
        with Bindings((dist, {"all_reduce": lambda *args, **kwargs: None} if redrawn else {})):
            stock(self)

    return Bindings((GPTModel, {"setup_embeddings_and_output_layer": setup}))


def block_spec(
    config: TransformerConfig,
    attention: object,
    vp_stage: int | None,
    stage: int,
    *,
    use_engine: bool,
) -> TransformerBlockSubmodules:
    """Megatron's layers for one chunk, with `attention` in place of its own."""
    config = copy.copy(config)
    config.transformer_impl = "transformer_engine" if use_engine else "local"
    # The weights of the grouped experts that are not Transformer Engine's cannot be resharded.
    config.moe_grouped_gemm = config.moe_grouped_gemm and use_engine
    config.moe_use_legacy_grouped_gemm = False
    try:
        kinds = (use_engine, config.normalization, config.qk_l2_norm)
        block = get_gpt_decoder_block_spec(config, *kinds, vp_stage=vp_stage, pp_rank=stage)
    except (AssertionError, ValueError) as error:
        raise ConfigError(f"Megatron cannot make the layers for {vp_stage=}: {error}") from error
    if not use_engine:  # before 0.20 it is Apex's wherever that is installed, which refuses RMSNorm
        rms_norm = config.normalization == "RMSNorm"
        block.layer_norm = LocalSpecProvider().layer_norm(rms_norm=rms_norm)
    own_attention = config.multi_latent_attention and use_engine
    if not (own_attention or (config.use_kitchen and config.use_kitchen_attention)):
        for layer in block.layer_specs:
            layer.submodules.self_attention.submodules.core_attention = attention
    added = additions_of(config)
    if not use_engine and (added or config.multi_latent_attention):
        first = get_transformer_layer_offset(config, vp_stage, stage)
        block.layer_specs = [
            adapted_spec(layer, config, linear=added.delta_net and config.linear_attention_freq[n])
            for n, layer in enumerate(block.layer_specs, first)
        ]
        block.layer_norm = ZeroCenteredNorm if added.zero_centered_norms else block.layer_norm
    return block


def prediction_spec(
    config: TransformerConfig, block: TransformerBlockSubmodules, vp_stage: int | None, stage: int
) -> object:
    """Multi-token prediction after `block`, with attention even where that ends in a delta net."""
    last = block.layer_specs[-1]
    use_engine = HAS_TRANSFORMER_ENGINE and "Torch" not in str(block.layer_norm)
    if (added := additions_of(config)).delta_net:
        plain = copy.copy(config)
        plain.linear_attention_freq = [0] * config.num_layers
        last = block_spec(plain, TorchAttention, vp_stage, stage, use_engine=False).layer_specs[-1]
    layers = TransformerBlockSubmodules([last])
    spec = get_gpt_mtp_block_spec(config, layers, use_engine and not added, vp_stage, stage)
    for parts in (layer.submodules for layer in spec.layer_specs) if spec else ():
        parts.enorm = parts.hnorm = parts.layer_norm = block.layer_norm
    return spec


def set_tensor_parallel_attributes(chunk: torch.nn.Module) -> None:
    """With `perform_initialization=False` split weights go unmarked, and out of the grad norm."""
    gated = getattr(getattr(chunk, "config", None), "gated_linear_unit", False)
    for name, module in chunk.named_modules():
        stride = 2 if gated and name.endswith("linear_fc1") else 1  # gate and up are split apart
        for kind, axis in _SPLIT_AXIS:
            weight = getattr(module, "weight", None) if isinstance(module, kind) else None
            if weight is not None and not hasattr(weight, "tensor_model_parallel"):
                vars(weight).update(
                    tensor_model_parallel=True, partition_dim=axis, partition_stride=stride
                )
    for parameter in chunk.parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)


def wrap_in_ddp(
    chunk: MegatronModule,
    config: TransformerConfig,
    ddp_config: DistributedDataParallelConfig,
    groups: NativeCollection,
    *,
    first: bool,
) -> DistributedDataParallel:
    ddp_settings.check_ddp_fits(ddp_config, config, groups)
    ddp_settings.resolve_num_buckets(ddp_config, chunk)
    if not ddp_config.reduce_scatter_with_fp32_accumulation:
        return _ddp(chunk, config, ddp_config, groups, first=first)
    # That reduction takes one bucket at a time, and older DDP joins those of a later chunk.
    with ddp_settings.restoring_reduce_scatter():
        wrapped = _ddp(chunk, config, ddp_config, groups, first=True)
    ddp_settings.accumulate_in_fp32(wrapped)
    return wrapped


def _ddp(
    chunk: MegatronModule,
    config: TransformerConfig,
    ddp_config: DistributedDataParallelConfig,
    groups: NativeCollection,
    *,
    first: bool,
) -> object:
    # Later chunks and stages reduce while earlier ones compute, so only the first needs buckets.
    options: dict[str, object] = {"disable_bucketing": not first, "pg_collection": groups}
    if ddp_config.use_distributed_optimizer and hasattr(
        DistributedOptimizer, "compute_full_param_layout"
    ):
        bucketed = first and ddp_config.overlap_grad_reduce and groups.pp.rank() == 0
        if bucketed and ddp_config.bucket_size is None:
            return DistributedDataParallel(config, ddp_config, chunk, **options)  # it picks a size
        fixes.mark_experts(chunk)  # DDP would only after the layout, which goes by these marks
        options["full_param_layout"] = DistributedOptimizer.compute_full_param_layout(
            [parameter for parameter in chunk.parameters() if parameter.requires_grad],
            ddp_config.bucket_size if bucketed else None,
            groups.intra_dp_cp.size(),
            ddp_config,
            expert_data_parallel_world_size=groups.intra_expt_dp.size(),
        )
    return DistributedDataParallel(config, ddp_config, chunk, **options)


def validate(config: OptimizerConfig | DistributedDataParallelConfig) -> None:
    """Run Megatron's checks of a config, which may have changed since it was made."""
    for name in ("__post_init__", "validate"):  # newer Megatron has only the second
        if hasattr(config, name):
            getattr(config, name)()


def has_transformer_engine_adam() -> bool:
    return bool(megatron_optimizer.Adam.__module__.startswith("transformer_engine"))


def measures_optimizer(timers: object) -> bool:
    """The optimizer's timers are of level 1, and Megatron hands out idle ones above its own."""
    return isinstance(timers, Timers) and timers._log_level >= 1


def group_overrides(config: OptimizerConfig, model_config: TransformerConfig) -> object:
    """The settings by parameter group. Only Megatron's training script adds those of muP."""
    overrides = megatron_optimizer.get_standard_config_overrides(config)
    if getattr(model_config, "use_mup", False):
        overrides |= megatron_optimizer.get_mup_config_overrides(
            config, model_config.mup_width_mult, config.optimizer
        )
    return overrides


def apply_group_settings(optimizer: MegatronOptimizer) -> None:
    """Megatron only notes each group's rate and share of the decay, for a scheduler to apply."""
    for group in optimizer.param_groups:
        group["lr"] = group["max_lr"]
        group["weight_decay"] = optimizer.config.weight_decay * group["wd_mult"]
        # A group's min_lr outranks the scheduler's even when it is None, which then fails.
        if group.get("min_lr", 0) is None:
            del group["min_lr"]


def count_experts_over_expert_tp(optimizer: MegatronOptimizer, groups: NativeCollection) -> None:
    """The gradient norm takes an unsplit parameter from TP rank 0 alone, even if it is an expert's
    and the other TP ranks hold other experts."""
    for inner in inner_optimizers(optimizer):
        if any(group.get("is_expert_parallel") for group in inner.param_groups):
            inner.tp_group = groups.expt_tp
