"""How a model's tower and its language model fit together, by its config."""

import functools
from collections.abc import Callable
from typing import Any

import attrs

from pgkit.arguments import Json
from pgkit.families.multimodal import multimodal_family, rotary_axes
from pgkit.families.reads import Fields
from pgkit.families.settings import read_settings
from pgkit.families.writing import PART_OF
from pgkit.hf.vision.tokens import GridPositions, SeenAhead
from pgkit.hf.vision.towers import IMAGE_KEYS, VIDEO_KEYS, Patches, Squares, transformers_config
from pgkit.models.layers.image_attention import add_image_attention
from pgkit.models.layers.multimodal_rotary import add_multimodal_rotary
from pgkit.protocols import Chunk
from pgkit.training import Media


@attrs.frozen(eq=False)
class Joint:
    """`adapt` lets a chunk take what `token_inputs` gives. The others are as in `Encoder`."""

    media: list[Media]
    after_layers: tuple[int, ...]
    token_inputs: Callable[..., dict[str, object]]
    adapt: Callable[[Chunk], None]


def read_joint(text: Json) -> Joint:
    """From the language model's config. It refuses a tower that does not fit that model."""
    whole, settings = text[PART_OF], read_settings(text)
    config, shape = transformers_config(whole), settings.architecture
    fields = Fields(vars(config))
    tower = Fields(vars(config.vision_config), "vision_config.")
    if not (family := multimodal_family(whole)).sections:
        return _of_gemma(fields, tower, shape.vocab)

    if tower.count("out_hidden_size") != shape.hidden:
        raise tower.refuse("out_hidden_size", f"is not the hidden_size. Give {shape.hidden}.")
    # Qwen3.5's configs have the field too, and transformers passes over it there.
    taps: list[Any] = []
    if whole["model_type"].startswith("qwen3_vl"):
        taps = list(tower.get("deepstack_visual_indexes", ()))
    if len({*taps} & {*range(tower.count("depth"))}) < len(taps) or len(taps) > shape.layers:
        raise tower.refuse(
            "deepstack_visual_indexes",
            f"does not fit the model. Give at most {shape.layers} of the tower's blocks, from 0.",
        )
    image, video = (
        fields.count(f"{kind}_token_id", zero=True, most=shape.vocab - 1)
        for kind in ("image", "video")
    )
    merge, frames = tower.count("spatial_merge_size"), tower.count("temporal_patch_size")
    width = tower.count("in_channels") * frames * tower.count("patch_size") ** 2
    media = [
        Media(
            keys=each.keys, token_id=token, rows=each.rows, split=each.split, forward=each.forward
        )
        for each, token in (
            (Patches(IMAGE_KEYS, width, merge), image),
            (Patches(VIDEO_KEYS, width, merge), video),
        )
    ]
    per_second = tower.number("tokens_per_second") if family.timed else None
    turned = int(shape.head_size * settings.gpt.get("rotary_percent", 1))
    adapt = functools.partial(add_multimodal_rotary, axes=rotary_axes(whole, -(-turned // 2)))
    positions = GridPositions((image, video), merge, per_second)
    return Joint(media, tuple(range(len(taps))), positions, adapt)


def _of_gemma(fields: Fields, tower: Fields, vocab: int) -> Joint:
    token = fields.count("image_token_index", zero=True, most=vocab - 1)
    rows, size = fields.count("mm_tokens_per_image"), tower.count("image_size")
    side = size // tower.count("patch_size")
    if (pool := side // int(rows**0.5)) == 0 or (side // pool) ** 2 != rows:
        raise fields.refuse(
            "mm_tokens_per_image",
            f"does not fit images of {side} by {side} patches. Give the square of a divisor.",
        )
    each = Squares((tower.count("num_channels"), size, size))
    images = Media(
        keys=IMAGE_KEYS[0], token_id=token, rows=rows, split=each.split, forward=each.forward
    )
    adapt = functools.partial(add_image_attention, tokens_per_image=rows)
    return Joint([images], (), SeenAhead(token, rows), adapt)
