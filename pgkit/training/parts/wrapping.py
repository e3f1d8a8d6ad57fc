"""Put the parts of a model in DDP."""

from collections.abc import Callable
from typing import Any

from pgkit.models.parts import LANGUAGE, Parts
from pgkit.training.parts.refusals import require_alike
from pgkit.training.parts.together import from_language, opening

Wrap = Callable[..., list[Any]]  # `wrap_model`
_WRAP = "wrap a model"
_AS_THE_LANGUAGE_MODEL = ("use_distributed_optimizer", "grad_reduce_in_fp32")


def wrap_parts(model: Parts, ddp_config: object, groups: object, wrap: Wrap) -> Any:
    with opening(model).checking(_WRAP):
        model.require_own_groups(groups)
    require_alike(model)
    with opening(model).checking(_WRAP):
        if (language := model.parts[LANGUAGE]).groups is not None:
            language.chunks = wrap(language.chunks, ddp_config=ddp_config)
    wrap_encoders(model, wrap)
    return model


def wrap_encoders(model: Parts, wrap: Wrap) -> None:
    """Those that have something to train. Their reductions overlap nothing, so a rank that has no
    item, or whose items leave a parameter unused, needs no pass to keep step with the others."""
    language, own = model.parts[LANGUAGE], None
    if language.chunks:
        own = {key: getattr(language.chunks[0].ddp_config, key) for key in _AS_THE_LANGUAGE_MODEL}
    settings = from_language(model, own)
    for part in model.parts.values():
        trains = any(p.requires_grad for chunk in part.chunks for p in chunk.parameters())
        with opening(model).checking(_WRAP):
            if trains and part is not language:
                part.chunks = wrap(part.chunks, ddp_config=settings)
