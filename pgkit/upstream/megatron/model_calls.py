"""Where a program's calls enter a Megatron model, which then reads the global groups."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.transformer.module import Float16Module, MegatronModule

from pgkit.upstream.patches import Scope, wrapping


def with_inner_modules(chunk: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The chunk, the model inside `Float16Module`, and that model's parts, such as its decoder."""
    yield chunk
    if isinstance(chunk, Float16Module):
        yield from with_inner_modules(chunk.module)
    else:
        yield from (part for part in chunk.children() if isinstance(part, MegatronModule))


@wrapping(
    "glue", Scope.ACTIVATE, ".models.common.language_module.language_module:LanguageModule.__init__"
)
def after_language_model_init(stock: Any, note: Callable[[torch.nn.Module, Any], None]) -> object:
    """Notes the collection that each new GPT, BERT, T5 or hybrid model is given, so that the model
    can activate it when it is called."""

    @functools.wraps(stock)
    def init(
        self: torch.nn.Module, config: object, pg_collection: object = None, **options: object
    ) -> None:
        stock(self, config, pg_collection, **options)
        note(self, pg_collection)

    return init
