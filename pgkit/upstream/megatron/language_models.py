"""Megatron's two causal language models, and how they and their versions differ.

`HybridModel` has one mixer, attention, MLP or set of experts in each layer, by a pattern such as
"M*M-". Before 0.18 its name is `MambaModel`.
"""

import itertools
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import get_num_layers_to_build

from pgkit.upstream.megatron.versions import MEGATRON

if MEGATRON >= (0, 18):
    from megatron.core.models.hybrid.hybrid_model import HybridModel
else:
    from megatron.core.models.mamba import MambaModel as HybridModel

LanguageModel = Any  # one of `CLASSES`, unwrapped
CLASSES: tuple[Any, ...] = (GPTModel, HybridModel)
_HYBRID_NAMES = (".models.hybrid.hybrid_model:HybridModel", ".models.mamba:MambaModel")


def of_hybrid(method: str) -> tuple[str, ...]:
    """A patch's targets, under each name that the class has had."""
    return tuple(f"{name}.{method}" for name in _HYBRID_NAMES)


def is_hybrid(model: object) -> bool:
    return isinstance(model, HybridModel)


def stock_class(kind: type) -> Any:
    """The one of `CLASSES` that a model of this class is called as."""
    return HybridModel if issubclass(kind, HybridModel) else GPTModel


def final_norm(model: LanguageModel) -> torch.nn.Module | None:
    return getattr(model.decoder, "final_norm" if is_hybrid(model) else "final_layernorm", None)


def mixer_options(model: LanguageModel) -> dict[str, Any]:
    """The arguments that a hybrid's spec gives to its Mamba mixers."""
    spec = getattr(model, "hybrid_stack_spec", None) or getattr(model, "mamba_stack_spec", None)
    for name in ("submodules", "mamba_layer", "submodules", "mixer", "params"):
        spec = getattr(spec, name, None)
    return dict(spec or {})


def _layers_in(config: TransformerConfig, chunk: int | None, stage: int) -> int:
    """Given a layout, Megatron's function answers for this rank's stage, whichever is asked for."""
    if layout := config.pipeline_model_parallel_layout:
        return int(layout.get_num_layers_to_build(vp_stage=chunk, pp_rank=stage))
    return int(get_num_layers_to_build(config, chunk, stage))


def gpt_model(config: TransformerConfig, spec: object, **options: Any) -> LanguageModel:
    """One chunk, with the layers of `spec`."""
    return GPTModel(config, spec, **options)


def hybrid_model(config: TransformerConfig, spec: object, pattern: str, **options: Any) -> Any:
    """One chunk, with as many of the layers of `pattern` as `config` gives to its stage."""
    if MEGATRON < (0, 17):
        options.pop("vp_stage", None)
        return HybridModel(config, spec, hybrid_override_pattern=pattern, **options)
    ends = (config.num_layers_in_first_pipeline_stage, config.num_layers_in_last_pipeline_stage)
    if ends == (None, None):  # Megatron follows those two itself
        chunks, symbols = config.virtual_pipeline_model_parallel_size, iter(pattern)
        pattern = "|".join(
            "".join(itertools.islice(symbols, _layers_in(config, chunk, stage)))
            for chunk in (range(chunks) if chunks else [None])
            for stage in range(config.pipeline_model_parallel_size)
        )
    return HybridModel(config, spec, hybrid_layer_pattern=pattern, **options)
