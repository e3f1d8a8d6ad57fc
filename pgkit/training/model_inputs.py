"""A microbatch's keys that are for the model's own `forward`, such as images."""

import functools
import inspect
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from pgkit.errors import ConfigError
from pgkit.training.conventions import OWN_KEYS
from pgkit.training.microbatch import Microbatch
from pgkit.training.parts.packing import hint_at_a_tower
from pgkit.training.placement import Placement
from pgkit.upstream.megatron.language_models import stock_class
from pgkit.upstream.torch.copies import to_device

_MEDIA = re.compile(
    r"(\w+_)?pixel_values\w*|images?|videos?|audios?|input_features|input_values"
    r"|(image|video|audio)_(embeds|features)|multi_modal_(inputs|data)"
)
_EMBEDDINGS = ("inputs_embeds", "decoder_input")


def check_model_inputs(microbatch: Microbatch, placement: Placement, chunk: object) -> None:
    """Refuse an input that would not reach the model, or not beside the tokens that it is for."""
    named, shape = _own_parameters(chunk), microbatch.input_ids.shape
    for key, value in microbatch.given.items():
        if key not in named:
            if (key in _EMBEDDINGS or _MEDIA.fullmatch(str(key))) and not _is_empty(value):
                raise ConfigError(
                    f"it has {key!r}, which {type(chunk).__name__}.forward does not take, so the "
                    "model would run on input_ids alone. Name it as a parameter of forward, or "
                    "leave it out. If it is for loss_fn alone, rename it." + hint_at_a_tower([key])
                )
        elif holds_tensor(value) and not is_per_token(key, value, shape):
            as_given = Placement.as_given(microbatch)
            if not placement.index.equal(as_given.index):
                raise ConfigError(
                    f"{key} is for the model, and cannot follow its tokens, which are moved here "
                    "to remove padding, to pack rows or for parallelism. Give it a value for each "
                    f"token, {[*shape, '...']}, or pass unpadded rows without context parallelism."
                )


def model_inputs(
    microbatch: Microbatch, placement: Placement, chunk: object, device: torch.device
) -> dict[str, object]:
    inputs = {}
    for key, value in own_inputs(microbatch, chunk).items():
        if isinstance(value, Tensor):
            per_token = is_per_token(key, value, microbatch.input_ids.shape)
            value = to_device(placement.pick(value) if per_token else value, device)
        inputs[key] = value
    return inputs


def own_inputs(microbatch: Microbatch, chunk: object) -> dict[str, object]:
    named = _own_parameters(chunk)
    return {key: value for key, value in microbatch.given.items() if key in named}


def _own_parameters(chunk: object) -> frozenset[str]:
    kind: type = type(chunk)
    return _parameters_of(kind)


@functools.lru_cache(maxsize=32)
def _parameters_of(kind: type) -> frozenset[str]:
    """Those beyond Megatron's, of `forward` and of any base's that it hands `**kwargs` to."""
    names = set()
    for forward in (vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base)):
        _, *parameters = inspect.signature(forward).parameters.values()
        names |= {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    stock = inspect.signature(stock_class(kind).forward).parameters
    return frozenset(names - OWN_KEYS - stock.keys())


def is_per_token(key: str, value: object, shape: torch.Size) -> bool:
    return isinstance(value, Tensor) and value.shape[:2] == shape and not _MEDIA.fullmatch(key)


def holds_tensor(value: object) -> bool:
    return isinstance(value, Tensor | list | tuple | Mapping) and not _is_empty(value)


def _is_empty(value: object) -> bool:
    if isinstance(value, list | tuple | Mapping):
        return all(map(_is_empty, value.values() if isinstance(value, Mapping) else value))
    return value is None or (isinstance(value, Tensor) and value.numel() == 0)
