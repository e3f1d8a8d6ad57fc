"""The layers of a GPT, for the libraries that are installed."""

import copy
from typing import Any

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

from pgkit.collections import ProcessGroupCollection
from pgkit.collections._resolve import resolve_collection
from pgkit.mcore.attention import TorchAttention
from pgkit.mcore.versions import HAS_TRANSFORMER_ENGINE


def gpt_layer_spec(
    config: Any, vp_stage: int | None = None, *, groups: ProcessGroupCollection | None = None
) -> Any:
    """The `transformer_layer_spec` for one chunk of a `GPTModel`, dense or MoE.

    On a GPU with Transformer Engine installed, the layers are its. Elsewhere they are Megatron's
    plain torch layers, with an attention that takes packed sequences and context parallelism.

    Args:
        config: A `TransformerConfig`.
        vp_stage: The chunk's virtual stage, as `get_model` passes it.
        groups: Says which pipeline stage this is.
    """
    groups = resolve_collection(groups)
    use_engine = HAS_TRANSFORMER_ENGINE and groups.device.type == "cuda"
    if not use_engine:
        config = copy.copy(config)
        config.transformer_impl = "local"
        config.moe_grouped_gemm = False  # the only grouped experts left would need a CUDA package
    with groups.activate():
        block = get_gpt_decoder_block_spec(
            config, use_engine, config.normalization, vp_stage=vp_stage, pp_rank=groups.pp.rank()
        )
    if not use_engine:
        for layer in block.layer_specs:
            layer.submodules.self_attention.submodules.core_attention = TorchAttention
    return block
