"""`Encoder` and `Media`: what a user says about a module that feeds a language model."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from pgkit.arguments import as_count, require_functions
from pgkit.errors import ConfigError
from pgkit.training.conventions import OWN_KEYS


@attrs.frozen
class Media:
    """One kind of an encoder's input, such as images. An *item* is one of them.

    An item is a tuple with a tensor for each key. The encoder gives some rows for it, and these
    take the places of as many placeholders in `input_ids`, in order.

    Attributes:
        keys: The key of a sample or a microbatch that holds the items, or several keys.
        token_id: The placeholder.
        rows: How many rows each item gives, or a function `rows(*item)`.
        cost: `cost(*item)` is the encoder's work on it, in any unit. The default is its rows.
        split: `split(*values)` cuts the keys' values into items. By default, each value has one
            entry for each item: it is a list, or a tensor whose first axis counts them.
        forward: `forward(module, items)` encodes a list of items at once, and gives their rows one
            after another. By default, `module(*item)` is called for each, in the module's dtype.
    """

    keys: str | Sequence[str]
    token_id: int
    rows: int | Callable[..., int]
    cost: Callable[..., float] | None = attrs.field(default=None, kw_only=True)
    split: Callable[..., Iterable[Sequence[Tensor]]] | None = attrs.field(
        default=None, kw_only=True
    )
    forward: Callable[[Any, list[Any]], Tensor | Sequence[Tensor]] | None = attrs.field(
        default=None, kw_only=True
    )


@attrs.frozen
class Encoder:
    """A module whose outputs take the places of placeholders in a language model's input.

    Attributes:
        module: It gives [rows, the language model's hidden size], and does not communicate. It may
            be `None` on a rank that is not the encoder's, where it is dropped anyway.
        media: What it encodes: one `Media`, or a list. They are the same on every rank.
        after_layers: For a module that gives a tuple. Its first output replaces the placeholders'
            embeddings, and each further one is added after the language layer of this index.
    """

    module: torch.nn.Module | None
    media: Media | Sequence[Media]
    after_layers: Sequence[int] = attrs.field(default=(), kw_only=True)


@attrs.frozen
class Encoding:
    """A checked `Encoder`, without its module. Each `Media` has a tuple of keys."""

    media: tuple[Media, ...]
    after_layers: tuple[int, ...]

    @property
    def terms(self) -> object:
        """What all ranks can compare."""
        return [(each.keys, each.token_id) for each in self.media], self.after_layers


def read_encoder(name: str, encoder: object) -> Encoding:
    if not isinstance(encoder, Encoder):
        raise ConfigError(
            f"encoders[{name!r}] is a {type(encoder).__name__}. Pass Encoder(module, Media(...))."
        )
    media = tuple(encoder.media) if isinstance(encoder.media, Sequence) else (encoder.media,)
    if not media or not all(isinstance(each, Media) for each in media):
        raise ConfigError(f"The media of {name!r} are {encoder.media!r}. Give one or more Media.")
    layers = tuple(as_count("after_layers", layer, 0) for layer in encoder.after_layers)
    return Encoding(tuple(map(_checked, media)), layers)


def _checked(media: Media) -> Media:
    keys = tuple(media.keys) if isinstance(media.keys, list | tuple) else (media.keys,)
    if not keys or not all(isinstance(key, str) and key not in OWN_KEYS for key in keys):
        raise ConfigError(
            f"keys={media.keys!r} cannot name an encoder's input. Give keys such as 'pixel_values'."
        )
    require_functions(cost=media.cost, split=media.split, forward=media.forward)
    rows = media.rows if callable(media.rows) else as_count("rows", media.rows)
    return attrs.evolve(
        media, keys=keys, token_id=as_count("token_id", media.token_id, 0), rows=rows
    )
