"""Patches and version differences that building a model and its optimizer needs."""

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from megatron.core import optimizer as megatron_optimizer
from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import DistributedOptimizer, MegatronOptimizer, OptimizerConfig
from megatron.core.timers import Timers
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule

from pgkit.errors import ConfigError, PgkitError
from pgkit.protocols import Chunk
from pgkit.training.model_settings import field_blamed_by
from pgkit.upstream.bindings import Change
from pgkit.upstream.megatron import ddp_settings, fixes
from pgkit.upstream.megatron.language_models import (
    CLASSES,
    LanguageModel,
    is_hybrid,
    of_hybrid,
    stock_class,
)
from pgkit.upstream.megatron.parallel_state import NativeCollection
from pgkit.upstream.megatron.versions import MEGATRON, is_from_transformer_engine
from pgkit.upstream.megatron.wrappers import inner_optimizers
from pgkit.upstream.patches import Scope, editing, patch

# How Megatron's constructors say no. A RuntimeError may as well be a lost peer or a full GPU.
_REFUSALS = (AssertionError, ValueError, NotImplementedError, ImportError)
_SPLIT_AXIS = (
    (tensor_parallel.ColumnParallelLinear, 0),
    (tensor_parallel.VocabParallelEmbedding, 0),
    (tensor_parallel.RowParallelLinear, 1),
)


@patch("glue", Scope.BUILD, ".models.gpt:GPTModel.__init__", where_present=of_hybrid("__init__"))
def around_model_init(
    before: Callable[[LanguageModel, TransformerConfig], None],
    after: Callable[[LanguageModel], None],
) -> list[Change]:
    """Lets `get_model` check each model's config beforehand and draw its weights afterwards, for
    which Megatron has no hook. A refusal to build becomes an error that names the setting."""
    return [(kind, {"__init__": _around(kind.__init__, before, after)}) for kind in CLASSES]


def _around(
    stock: Callable[..., None], before: Callable[..., None], after: Callable[..., None]
) -> Callable[..., None]:
    @functools.wraps(stock)
    def init(self: object, config: TransformerConfig, *args: object, **kwargs: object) -> None:
        before(self, config)
        if is_hybrid(self) and MEGATRON < (0, 17):  # it has no virtual stages
            kwargs.pop("vp_stage", None)
        try:
            stock(self, config, *args, **kwargs)
        except Exception as error:
            field = field_blamed_by(error, config)
            if isinstance(error, PgkitError) or not (field or isinstance(error, _REFUSALS)):
                raise
            what = f"a model with {field}={getattr(config, field)!r}" if field else "this model"
            raise ConfigError(f"Megatron cannot build {what}: {error}") from error
        after(self)

    return init


@patch(
    "glue",
    Scope.BUILD,
    ".models.gpt:GPTModel.setup_embeddings_and_output_layer",
    "torch.distributed:all_reduce",
    where_present=of_hybrid("setup_embeddings_and_output_layer"),
)
def stages_built_apart() -> list[Change]:
    """Skips the all-reduce of a tied weight, which would wait for a stage that was refused.
    `get_model` draws the same weight on both stages afterwards."""
    name = "setup_embeddings_and_output_layer"
    stock = {kind: getattr(kind, name) for kind in CLASSES}

    def setup(self: LanguageModel) -> None:
        redrawn = self.config.perform_initialization
        skipped = {"all_reduce": lambda *args, **kwargs: None} if redrawn else {}
        with stages_built_apart.apply((dist, skipped)):
            stock[stock_class(type(self))](self)

    return [(kind, {name: setup}) for kind in CLASSES]


@editing("glue", Scope.OBJECT)
def set_tensor_parallel_attributes(chunk: torch.nn.Module) -> None:
    """Notes split weights as split. Before 0.18 Megatron does not if it leaves them uninitialised,
    and they drop out of the gradient norm."""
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
    ddp_settings.check_instances(ddp_config, groups)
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
    return is_from_transformer_engine(megatron_optimizer.Adam)


def measures_optimizer(timers: object) -> bool:
    """The optimizer's timers are of level 1, and Megatron hands out idle ones above its own."""
    return isinstance(timers, Timers) and timers._log_level >= 1


def optimizer_parts(
    config: OptimizerConfig, chunks: list[Chunk], groups: NativeCollection
) -> list[MegatronOptimizer]:
    """Those of the chain that Megatron builds."""
    overrides = group_overrides(config, chunks[0].config)
    chain = megatron_optimizer.get_megatron_optimizer(
        config, chunks, overrides, use_gloo_process_groups=False, pg_collection=groups
    )
    return list(chain.chained_optimizers)


def group_overrides(config: OptimizerConfig, model_config: TransformerConfig) -> object:
    """The settings by parameter group. Only Megatron's training script adds those of muP."""
    overrides = megatron_optimizer.get_standard_config_overrides(config)
    if getattr(model_config, "use_mup", False):
        overrides |= megatron_optimizer.get_mup_config_overrides(
            config, model_config.mup_width_mult, config.optimizer
        )
    return overrides


@editing("glue", Scope.OBJECT)
def apply_group_settings(optimizer: MegatronOptimizer) -> None:
    """Applies each parameter group's rate and decay, which Megatron leaves to a scheduler."""
    for group in optimizer.param_groups:
        group["lr"] = group["max_lr"]
        group["weight_decay"] = optimizer.config.weight_decay * group["wd_mult"]
        # A group's min_lr outranks the scheduler's even when it is None, which then fails.
        if group.get("min_lr", 0) is None:
            del group["min_lr"]


@editing("glue", Scope.OBJECT)
def count_experts_over_expert_tp(optimizer: MegatronOptimizer, groups: NativeCollection) -> None:
    """Counts experts' gradients over expert TP. The norm would take an unsplit parameter from TP
    rank 0 alone, though the other TP ranks hold other experts."""
    for inner in inner_optimizers(optimizer):
        if any(group.get("is_expert_parallel") for group in inner.param_groups):
            inner.tp_group = groups.expt_tp
