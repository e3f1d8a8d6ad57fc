"""A Hugging Face model as Megatron's config."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import attrs
import torch
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from torch.nn import functional

from pgkit.upstream.bindings import temporarily
from pgkit.upstream.megatron.versions import has_transformer_engine

_TANH_GELU = functools.partial(functional.gelu, approximate="tanh")
ACTIVATIONS: dict[str, Callable[..., torch.Tensor]] = {
    "silu": functional.silu,
    "swish": functional.silu,
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": _TANH_GELU,
    "gelu_new": _TANH_GELU,
    "quick_gelu": quick_gelu,
    "relu": functional.relu,
    "relu2": squared_relu,
}


@attrs.frozen(eq=False)
class Origin:
    """A Hugging Face model's `config.json` and `generation_config.json`, and what they imply.

    Attributes:
        float32: How the names end of the parameters that stay in fp32.
        narrowed: Those of them, by their Hugging Face names, that its files had in 16 bits.
        pad_token: Its `pad_token_id`, if the config leaves that to the family.
        has_head: Whether the model has the head of its `architectures`, and not a language model's.
        source: The name or path that it was loaded from.
        multimodal: Whether it is the text part of the model there.
    """

    config: dict[str, object]
    generation_config: dict[str, object] | None = None
    yarn: Mapping[str, object] = attrs.Factory(dict)
    float32: tuple[str, ...] = ()
    pad_token: object = None
    narrowed: frozenset[str] = frozenset()
    has_head: bool = False
    source: str | None = None
    multimodal: bool = False


@dataclasses.dataclass
class ConvertedConfig(TransformerConfig):  # type: ignore[misc]
    """As an `InitVar`, `origin` survives `dataclasses.replace` without being a field."""

    origin: dataclasses.InitVar[Origin | None] = None

    def __post_init__(self, origin: Origin | None = None) -> None:  # noqa: RUF033
        # Megatron runs a lone expert at weight 1, but refuses to be asked: the router cannot learn.
        lone_expert = {"moe_router_pre_softmax": True} if self.moe_router_topk == 1 else {}
        with temporarily(self, **lone_expert):
            super().__post_init__()
        if origin:  # `GPTModel` reads YaRN's settings from its config, which has no such fields
            self.__dict__.update(origin.yarn, origin=origin)


@dataclasses.dataclass
class ConfigWithAbsentBiases(ConvertedConfig):
    """A real field, so that `TransformerConfig(**asdict(config))` fails rather than train them."""

    absent_biases: tuple[str, ...] = ()


@dataclasses.dataclass
class ConvertedLatentConfig(ConvertedConfig, MLATransformerConfig):  # type: ignore[misc]
    pass


def widen_float32(chunk: torch.nn.Module) -> None:
    """`Float16Module` casts every parameter."""
    origin = origin_of(getattr(chunk, "config", None))
    for name, parameter in chunk.named_parameters() if origin and origin.float32 else ():
        if origin and name.endswith(origin.float32):
            parameter.data = parameter.data.float()
            if name.endswith("router.weight") and has_transformer_engine():
                router = chunk.get_submodule(name.removesuffix(".weight"))
                router.register_forward_pre_hook(_with_input_in_float32)


def _with_input_in_float32(_router: object, inputs: tuple[torch.Tensor, ...]) -> object:
    """Transformer Engine computes a router's product, and takes only operands of one dtype."""
    return inputs[0].float(), *inputs[1:]


def origin_of(config: object) -> Origin | None:
    held = getattr(config, "__dict__", {})
    if isinstance(held.get("hf_config"), dict):  # in a config that pgkit 0.1 pickled
        return Origin(held["hf_config"], held.get("hf_generation_config"))
    return held.get("origin") if isinstance(config, ConvertedConfig) else None
