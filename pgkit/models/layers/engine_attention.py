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
from pgkit.models.layers.engine_fallback import with_fallback
from pgkit.models.layers.engine_versions import missing_version

_BACKENDS = frozenset({"flash", "fused", "unfused"})
_EXCHANGES = ("p2p", "a2a", "all_gather", "a2a+p2p")


def why_no_backend(config: TransformerConfig) -> str | None:
    """The settings that it has no attention for, or `None` if it has one."""
    left, settings = _backends_left(config)
    if not left:
        return " and ".join(settings)
    for choice in _choices(config):
        if version := missing_version(choice):
            return f"{choice}, which needs {version}"
    for layer in _layers_under_cp(config) if config.cp_comm_type is None else ():
        if all((obstacles := _obstacles(config, layer)).values()):
            each = "; ".join(f"{way!r} {obstacle}" for way, obstacle in obstacles.items())
            return f"context_parallel_size={config.context_parallel_size} ({each})"
    return None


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
        *((n % 8, f"{name}={n}", {"flash", "fused"}) for name, n in _head_sizes(config).items()),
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


def _head_sizes(config: TransformerConfig) -> dict[str, int]:
    if not config.multi_latent_attention:
        return {"kv_channels": config.kv_channels}
    keys = config.qk_head_dim + config.qk_pos_emb_head_dim
    return {"qk_head_dim + qk_pos_emb_head_dim": keys, "v_head_dim": config.v_head_dim}


def _choices(config: TransformerConfig) -> list[str]:
    """Those that older versions lack."""
    names = ("qk_clip", "log_max_attention_logit", "attn_logit_softcapping")
    made = {name: getattr(config, name, None) for name in names} | {
        "softmax_type": config.softmax_type != "vanilla",
        "latent attention under CP": (
            config.multi_latent_attention and config.context_parallel_size > 1
        ),
    }
    return [choice for choice in made if made[choice]]


def engine_attention(config: TransformerConfig, groups: object) -> object:
    """The `core_attention` of a spec. It refuses a `cp_comm_type` that some layer cannot use."""
    # The unfused backend keeps every score, so it runs only if it was asked for or is needed.
    asked = getattr(config.attention_backend, "name", config.attention_backend) == "unfused"
    may_be_torch = not (asked or refused_by_torch_attention(config))
    if may_be_torch and _backends_left(config)[0] == {"unfused"}:
        return TorchAttention
    for layer in _layers_under_cp(config):
        given = config.cp_comm_type
        given = given[layer - 1] if isinstance(given, list) else given
        if _exchange(config, layer, given) == "a2a+p2p" and not getattr(groups, "hcp", None):
            raise ConfigError(
                "cp_comm_type='a2a+p2p' needs hierarchical context-parallel groups, and the "
                "collection has none. Give its Layout hcp=, or leave cp_comm_type out."
            )
    return _WithFallback if may_be_torch else _WithExchange


class _WithExchange:
    """Builds Megatron's `TEDotProductAttention`, which would take "p2p" for every layer."""

    falls_back = False

    def __new__(
        cls, config: TransformerConfig, layer_number: int, *args: object, **kwargs: Any
    ) -> Any:
        if config.context_parallel_size > 1:
            kwargs["cp_comm_type"] = _exchange(config, layer_number, kwargs.get("cp_comm_type"))
        stock = engine.TEDotProductAttention
        built = with_fallback(stock) if cls.falls_back else stock
        return built(config, layer_number, *args, **kwargs)


class _WithFallback(_WithExchange):
    falls_back = True


def _layers_under_cp(config: TransformerConfig) -> range:
    return range(1, config.num_layers + 1) if config.context_parallel_size > 1 else range(0)


def _slides(config: TransformerConfig, layer: int) -> bool:
    windowed = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer)
    return bool(windowed) and config.window_size[0] != -1


def _obstacles(config: TransformerConfig, layer: int) -> dict[str, str | None]:
    """For each way to exchange keys and values, what keeps a layer from it, if anything does."""
    heads = max(config.num_query_groups // config.tensor_model_parallel_size, 1)
    rules = (
        (_slides(config, layer), f"window_size={config.window_size}", ("a2a", "all_gather")),
        (config.softmax_type != "vanilla", f"softmax_type={config.softmax_type!r}", ("a2a",)),
        (
            heads % config.context_parallel_size,
            f"{heads} key-value heads for each tensor-parallel rank",
            ("p2p", "all_gather", "a2a+p2p"),
        ),
    )

    def obstacle(way: str) -> str | None:
        for applies, setting, ways in rules:
            if applies and way not in ways:
                return f"cannot run {setting}"
        choice = f"cp_comm_type={way!r}"
        latent = config.multi_latent_attention and f"latent attention with {choice}"
        version = (latent and missing_version(latent)) or missing_version(choice)
        return version and f"needs {version}"

    return {way: obstacle(way) for way in _EXCHANGES}


def _exchange(config: TransformerConfig, layer: int, given: str | None) -> str:
    """How a layer exchanges keys and values: as `given`, or else in the first way that works."""
    if given is not None and given not in _EXCHANGES:
        raise ConfigError(f"cp_comm_type={given!r} is unknown. Give one of {_EXCHANGES}.")
    obstacles = _obstacles(config, layer)
    possible = [way for way in _EXCHANGES if not obstacles[way]]
    way = given or next(iter(possible), _EXCHANGES[0])
    if way in possible:
        return way
    fix = f"Set cp_comm_type={possible[0]!r} or leave it out" if possible else "Leave it out"
    raise ConfigError(
        f"At context_parallel_size={config.context_parallel_size}, cp_comm_type={way!r} "
        f"{obstacles[way]}. {fix}, or pass layers='torch'."
    )
