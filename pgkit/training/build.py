"""Build a model's chunks and wrap them for training."""

import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from megatron.core import utils as megatron_utils
from megatron.core.enums import ModelType
from megatron.core.transformer.module import Float16Module

from pgkit.arguments import as_flag
from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collection import require_roles
from pgkit.collections.collective import Collective
from pgkit.collections.failures import failing_together
from pgkit.collections.resolve import collection_to_tell, resolve_collection, set_collection
from pgkit.errors import ConfigError
from pgkit.layout import Layout
from pgkit.models.parts import Parts
from pgkit.protocols import Chunk, Config, Model
from pgkit.tensors.view import ModelView
from pgkit.training import building, refusals
from pgkit.training.building import around_model_init, stages_built_apart
from pgkit.training.config_reading import ddp_config_from, parallel_sizes
from pgkit.training.initial_weights import redraw_weights, seed_generators, seed_of_weights
from pgkit.training.parts.wrapping import wrap_parts
from pgkit.training.refused_optimizer import check_ddp_fits
from pgkit.training.routers import Routers
from pgkit.training.tied import settle_tied_weights
from pgkit.upstream.megatron import tied_prediction
from pgkit.upstream.megatron.converted import widen_float32
from pgkit.upstream.megatron.ddp_settings import optimizer_instances
from pgkit.upstream.megatron.language_models import LanguageModel, is_hybrid
from pgkit.upstream.megatron.wrappers import chunks_of, is_ddp

_BUILD = "build a model"
_log = logging.getLogger("pgkit.training")


def get_model(
    model_provider_func: Callable[..., torch.nn.Module],
    model_type: ModelType = ModelType.encoder_or_decoder,
    wrap_with_ddp: bool = True,
    *,
    ddp_config: object = None,
    pipeline_split_rank: int | None = None,
    groups: ProcessGroupCollection | None = None,
) -> list[Any]:
    """Build this rank's chunks of a model, one per virtual stage. All members call it.

    One seed gives a `GPTModel` or a `HybridModel` the same full weights under every layout. The
    seed is that of `groups.rng`, or else the first member's `torch.initial_seed()`.

    Args:
        model_provider_func: Makes one chunk. It gets `pre_process` and `post_process`, and
            `vp_stage` and `pg_collection` if its signature takes them.
        model_type: Set on each chunk, for Megatron's schedules.
        wrap_with_ddp: Whether to finish with `wrap_model`. A model that is only run needs no DDP.
        ddp_config: As in `wrap_model`.
        pipeline_split_rank: Makes it an encoder-decoder model whose decoder starts on this stage.
            The provider then also gets `add_encoder` and `add_decoder`.
        groups: The collection to build on.

    Raises:
        ConfigError: On every member, if the model would ignore a setting of its config or fail on
            it. The message names the setting.
    """
    groups = resolve_collection(groups)
    require_roles(groups, "tp", "pp", "cp", "dp_cp", "embd")
    collective = Collective.of(groups)
    with collective.checking(_BUILD):
        wrap_with_ddp = as_flag("wrap_with_ddp", wrap_with_ddp, absent=True)
        ddp_config = ddp_config_from(ddp_config, optimizer_instances(groups))
        calls = _provider_calls(model_provider_func, groups, pipeline_split_rank)
    with groups.activate():
        with failing_together(groups, _BUILD):
            seed = seed_of_weights(groups)

        def finish(model: LanguageModel) -> None:
            if is_hybrid(model):
                refusals.check_hybrid_chunk(model)
            _check_embedding_stages(model, groups.layout)
            tied_prediction.drop_spare_output_weight(model)
            redraw_weights(model, groups, seed)
            seed_generators(groups, seed)  # for what the provider adds, such as a value head

        def check(model: LanguageModel, config: Config) -> None:
            _check_sizes(config, groups)
            if is_hybrid(model):
                refusals.check_hybrid_config(config)
            refusals.check_config(config, groups)

        streams = groups.rng.state_dict()
        with collective.checking(_BUILD):
            try:
                with around_model_init(check, finish), stages_built_apart():
                    seed_generators(groups, seed)
                    made = [model_provider_func(**arguments) for arguments in calls]
            finally:
                groups.rng.load_state_dict(streams)
            chunks = [_prepare(chunk, model_type, groups) for chunk in made]
        if not wrap_with_ddp:  # or else wrap_model does it
            with failing_together(groups, _BUILD):
                refusals.check_model(chunks, groups, training=False)
        if groups.dp_cp.rank() == 0:
            count = sum(p.numel() for chunk in chunks for p in chunk.parameters())
            _log.info(
                "%d parameters on tensor rank %d, pipeline rank %d",
                *(count, groups.tp.rank(), groups.pp.rank()),
            )
        return wrap_model(chunks, ddp_config=ddp_config, groups=groups) if wrap_with_ddp else chunks


def wrap_model(
    model: Model | Parts, *, ddp_config: object = None, groups: ProcessGroupCollection | None = None
) -> list[Any]:
    """Wrap each chunk in Megatron's DDP, and give all replicas the first one's parameters.

    Args:
        model: Chunks from `get_model(..., wrap_with_ddp=False)`, or a `MultimodalModel` of such
            chunks, which is changed and returned.
        ddp_config: A `DistributedDataParallelConfig`, or a dict or DictConfig of its fields, such
            as `overlap_grad_reduce` and `overlap_param_gather`. Unless it says otherwise, a dict
            has `use_distributed_optimizer` and `grad_reduce_in_fp32` on, and as many optimizer
            instances as the collection.
        groups: The model's collection.

    Raises:
        ConfigError: On every member, if a setting of the model's config cannot be trained with.
    """
    if isinstance(model, Parts):
        return cast(list[Any], wrap_parts(model, ddp_config, groups, wrap_model))
    given, groups = groups, collection_to_tell(groups, model)
    require_roles(groups, "tp", "pp", "cp", "ep", "dp", "dp_cp", "expt_dp", "embd", "pos_embd")
    with Collective.of(groups).checking("wrap a model"):
        resolve_collection(given, model)
        chunks = chunks_of(model)
        ddp_config = ddp_config_from(ddp_config, optimizer_instances(groups))
        if any(map(is_ddp, chunks)):
            raise ConfigError("The model is in DDP already. Build it with wrap_with_ddp=False.")
    wrapped: list[Chunk] = []
    view = ModelView(chunks, groups)
    with groups.activate(), failing_together(groups, "wrap a model"), view.filling():
        refusals.check_model(chunks, groups, training=True)
        settle_tied_weights(chunks, groups)
        for chunk in chunks:
            building.set_tensor_parallel_attributes(chunk)
            set_collection(chunk, groups)
            config = megatron_utils.get_model_config(chunk)
            check_ddp_fits(ddp_config, config, groups)
            wrapped.append(
                building.wrap_in_ddp(chunk, config, ddp_config, groups, first=not wrapped)
            )
            wrapped[-1].broadcast_params()
    return wrapped


def unwrap_model(model: object, module_instances: type | tuple[type, ...] | None = None) -> Any:
    """The module inside DDP and `Float16Module`, or a list of them for a list.

    Args:
        model: A chunk, or a list of chunks.
        module_instances: The wrapper classes to take off instead.
    """
    listed = list(model) if isinstance(model, tuple | torch.nn.ModuleList) else model
    return megatron_utils.unwrap_model(listed, module_instances)


def _provider_calls(
    provider: Callable[..., object], groups: ProcessGroupCollection, split: int | None
) -> list[Mapping[str, object]]:
    layout, stage = groups.layout, groups.pp.rank()
    first, last = stage == 0, stage == layout.pp - 1
    calls: list[dict[str, object]]
    if split is None:
        calls = [
            {"pre_process": first and chunk == 0, "post_process": last and chunk == count - 1}
            for count in [layout.vpp or 1]
            for chunk in range(count)
        ]
    else:
        calls = [_encoder_decoder_call(layout, stage, split)]

    parameters = inspect.signature(provider).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if layout.vpp and not (takes_any or "vp_stage" in parameters):
        raise ConfigError(
            f"With vpp={layout.vpp} the provider must take vp_stage, and pass it to "
            "gpt_layer_spec and GPTModel. Add it to the provider's signature."
        )
    for chunk, call in enumerate(calls):
        optional = {"vp_stage": chunk if layout.vpp else None, "pg_collection": groups}
        call |= {name: value for name, value in optional.items() if takes_any or name in parameters}
    return list(calls)


def _encoder_decoder_call(layout: Layout, stage: int, split: int) -> dict[str, object]:
    if layout.vpp:
        raise ConfigError(
            f"An encoder-decoder model cannot be interleaved, and vpp={layout.vpp}. "
            "Drop vpp or pipeline_split_rank."
        )
    if type(split) is not int or (layout.pp > 1 and not 0 < split < layout.pp):
        raise ConfigError(
            f"pipeline_split_rank={split!r} leaves no stage for the encoder or the decoder. "
            f"With pp={layout.pp}, give an int from 1 to {max(layout.pp - 1, 1)}."
        )
    return {
        "pre_process": stage in (0, split),
        "post_process": stage in (split - 1, layout.pp - 1),
        "add_encoder": layout.pp == 1 or stage < split,
        "add_decoder": layout.pp == 1 or stage >= split,
    }


def _check_sizes(config: Config, groups: ProcessGroupCollection) -> None:
    dense = not getattr(config, "num_moe_experts", None)
    wrong = {
        name: size
        for name, size in parallel_sizes(groups.layout).items()
        if getattr(config, name, size) != size and not (dense and name.startswith("expert"))
    }
    if wrong:
        found = ", ".join(f"{name}={getattr(config, name)}" for name in wrong)
        wanted = ", ".join(f"{name}={size}" for name, size in wrong.items())
        raise ConfigError(f"The model's config has {found}. For {groups.layout!r}, set {wanted}.")
    layout = groups.layout
    axes = layout.order.split("-")
    if not dense and min(layout.ep, layout.expt_tp) > 1 and axes.index("ep") < axes.index("tp"):
        raise ConfigError(
            f"order={layout.order!r} has 'ep' before 'tp', and Megatron's MoE layers would send "
            "tokens to the wrong ranks. Put 'tp' before 'ep', or set expt_tp=1."
        )


def _check_embedding_stages(model: LanguageModel, layout: Layout) -> None:
    if layout.embd_stages is not None and model.share_embeddings_and_output_weights:
        raise ConfigError(
            f"embd_stages={layout.embd_stages} cannot serve a GPTModel whose embedding is tied, "
            "which is on the first and the last stage. Leave it out."
        )
    if len(layout.pos_embd_stages or ()) > 1:
        raise ConfigError(
            f"pos_embd_stages={layout.pos_embd_stages} cannot serve a GPTModel, which has position "
            "embeddings only on the first stage. Leave it out."
        )


def _prepare(chunk: object, model_type: ModelType, groups: ProcessGroupCollection) -> Any:
    if not isinstance(chunk, torch.nn.Module) or not hasattr(chunk, "config"):
        raise ConfigError(
            f"The provider returned a {type(chunk).__name__}. "
            "Return a module with a .config, such as a GPTModel."
        )
    config: Any = chunk.config
    _check_sizes(config, groups)
    chunk.model_type = model_type
    building.set_tensor_parallel_attributes(chunk)
    chunk.to(groups.device)
    wrapped = chunk
    if config.fp16 or config.bf16:
        with Routers([chunk]).spared_by_casts():
            wrapped = Float16Module(config, chunk)
        widen_float32(chunk)
    set_collection(wrapped, groups)
    return wrapped
