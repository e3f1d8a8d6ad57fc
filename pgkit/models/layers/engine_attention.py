"""What Transformer Engine's attention can run. It finds out itself only in the first forward pass.

The rules are those of its `get_attention_backend` and `attn_forward_func_with_cp` that hold on
every GPU, whichever of cuDNN and FlashAttention is installed.
"""

from typing import Any

import torch
from megatron.core.extensions import transformer_engine as engine
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import is_layer_window_attention

from pgkit.errors import ConfigError
from pgkit.models.layers.attention import TorchAttention, refused_by_torch_attention

_BACKENDS = frozenset({"flash", "fused", "unfused"})
_EXCHANGES = ("p2p", "a2a", "all_gather", "a2a+p2p")


def why_no_backend(config: TransformerConfig) -> str | None:
    """The settings that together rule out all of its backends, or `None` if one is left."""
    left, settings = _backends_left(config)
    return None if left else " and ".join(settings)


def _backends_left(config: TransformerConfig) -> tuple[set[str], list[str]]:
    """With the settings that rule out the others."""
    chosen = getattr(config.attention_backend, "name", config.attention_backend)
    half = config.fp16 or config.bf16 or config.params_dtype != torch.float32
    softcap = getattr(config, "attn_logit_softcapping", None)
    cp_size, layers = config.context_parallel_size, range(1, config.num_layers + 1)
    rules = (
        (chosen != "auto", f"attention_backend={chosen}", _BACKENDS - {chosen}),
        (cp_size > 1, f"context_parallel_size={cp_size}", {"unfused"}),
        (not (half or config.enable_autocast), "fp32", {"flash", "fused"}),
        (config.kv_channels % 8, f"kv_channels={config.kv_channels}", {"flash", "fused"}),
        (config.softmax_type != "vanilla", f"softmax_type={config.softmax_type!r}", {"flash"}),
        (config.qk_clip, "qk_clip=True", {"flash"}),
        (config.log_max_attention_logit, "log_max_attention_logit=True", {"flash"}),
        (softcap, f"attn_logit_softcapping={softcap}", {"fused"}),
        (
            config.attention_dropout and any(_slides(config, layer) for layer in layers),
            f"attention_dropout={config.attention_dropout} in a sliding window",
            {"fused"},
        ),
    )
    left, settings = set(_BACKENDS), []
    for applies, setting, ruled_out in rules:
        if applies and left & ruled_out:
            left -= ruled_out
            settings.append(setting)
    return left, settings


def engine_attention(config: TransformerConfig, groups: object) -> object:
    """The `core_attention` of a spec. It refuses a `cp_comm_type` that some layer cannot use."""
    # The unfused backend keeps every score, so it runs only if it was asked for or is needed.
    asked = getattr(config.attention_backend, "name", config.attention_backend) == "unfused"
    if _backends_left(config)[0] == {"unfused"} and not (
        asked or refused_by_torch_attention(config)
    ):
        return TorchAttention
    if config.context_parallel_size == 1:
        return engine.TEDotProductAttention
    for layer in range(1, config.num_layers + 1):
        given = config.cp_comm_type
        given = given[layer - 1] if isinstance(given, list) else given
        if _exchange(config, layer, given) == "a2a+p2p" and not getattr(groups, "hcp", None):
            raise ConfigError(
                "cp_comm_type='a2a+p2p' needs hierarchical context-parallel groups, and the "
                "collection has none. Give its Layout hcp=, or leave cp_comm_type out."
            )
    return _WithExchange if config.cp_comm_type is None else engine.TEDotProductAttention


class _WithExchange:
    """Builds Megatron's `TEDotProductAttention`, which would take "p2p" for every layer."""

    def __new__(
        cls, config: TransformerConfig, layer_number: int, *args: object, **kwargs: Any
    ) -> Any:
        kwargs["cp_comm_type"] = _exchange(config, layer_number, kwargs.get("cp_comm_type"))
        return engine.TEDotProductAttention(config, layer_number, *args, **kwargs)


def _slides(config: TransformerConfig, layer: int) -> bool:
    windowed = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer)
    return bool(windowed) and config.window_size[0] != -1


def _exchange(config: TransformerConfig, layer: int, given: str | None) -> str:
    """How a layer exchanges keys and values: as `given`, or else in the first way that works."""
    if given is not None and given not in _EXCHANGES:
        raise ConfigError(f"cp_comm_type={given!r} is unknown. Give one of {_EXCHANGES}.")
    heads = max(config.num_query_groups // config.tensor_model_parallel_size, 1)
    cp_size = config.context_parallel_size
    rules = (
        (_slides(config, layer), f"window_size={config.window_size}", ("a2a", "all_gather")),
        (config.softmax_type != "vanilla", f"softmax_type={config.softmax_type!r}", ("a2a",)),
        (
            heads % cp_size,
            f"{heads} key-value heads for each tensor-parallel rank",
            ("p2p", "all_gather", "a2a+p2p"),
        ),
    )
    limits = [(setting, ways) for applies, setting, ways in rules if applies]
    possible = [way for way in _EXCHANGES if all(way in ways for _, ways in limits)]
    if possible and given in (None, *possible):
        return given or possible[0]
    asked = "any cp_comm_type" if given is None else f"cp_comm_type={given!r}"
    fix = f"Set cp_comm_type={possible[0]!r} or leave it out" if possible else "Lower the size"
    raise ConfigError(
        f"Transformer Engine cannot run {' and '.join(setting for setting, _ in limits)} at "
        f"context_parallel_size={cp_size} with {asked}. {fix}, or pass layers='torch'."
    )
