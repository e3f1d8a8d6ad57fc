"""The vision towers of transformers, and how a processor's tensors are fed to them."""

import copy
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from pgkit.arguments import Json
from pgkit.errors import ConfigError
from pgkit.families.extra import extra
from pgkit.families.multimodal import multimodal_family

IMAGE_KEYS = ("pixel_values", "image_grid_thw")
VIDEO_KEYS = ("pixel_values_videos", "video_grid_thw")
Items = Sequence[tuple[Tensor, ...]]


def transformers_config(whole: Json) -> Any:
    """It has the defaults that the tower is built with."""
    transformers, kind = extra("transformers"), whole["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        raise ConfigError(
            f"model_type={kind!r} takes its vision tower from transformers, and version "
            f"{transformers.__version__} has none. Upgrade transformers."
        )
    try:
        return transformers.AutoConfig.for_model(**copy.deepcopy(whole))
    except Exception as error:
        raise ConfigError(f"transformers cannot read the config: {error}. Correct it.") from error


def build_tower(whole: Json, dtype: torch.dtype) -> torch.nn.Module:
    """With random weights. Its parameters have the same names under every transformers."""
    config, kind = transformers_config(whole), whole["model_type"]
    family = multimodal_family(whole)
    own = getattr(extra(f"transformers.models.{kind}.modeling_{kind}"), family.tower_class)
    options = {"dtype": dtype, "attn_implementation": "sdpa"}
    with torch.random.fork_rng(devices=[]):
        if family.sections:
            tower: torch.nn.Module = own._from_config(config.vision_config, **options)  # noqa: SLF001
            return tower.train()
        siglip = extra("transformers").AutoModel.from_config(config.vision_config, **options)
    siglip = getattr(siglip, "vision_model", siglip)
    if hasattr(siglip, "head"):  # Gemma does not use its output
        siglip.head.requires_grad_(False)
    parts = {"vision_tower": siglip, "multi_modal_projector": own(config).to(dtype)}
    return torch.nn.ModuleDict(parts).train()


def tower_shapes(whole: Json) -> dict[str, tuple[int, ...]]:
    return _shapes(json.dumps(whole, default=str))


@functools.lru_cache(maxsize=8)
def _shapes(whole: str) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        tower = build_tower(json.loads(whole), torch.float32)
    return {name: tuple(tensor.shape) for name, tensor in tower.state_dict().items()}


def _tensor(key: str, value: object, ending: tuple[int, ...]) -> Tensor:
    """With one axis before `ending`, however many it had."""
    if not isinstance(value, Tensor) or value.shape[-len(ending) :] != ending:
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise ConfigError(
            f"{key} is of {found}. Give a tensor whose shape ends in {list(ending)}, as the "
            "model's processor does with return_tensors='pt'."
        )
    return value.reshape(-1, *ending)


def _pixels(key: str, value: object, ending: tuple[int, ...]) -> Tensor:
    if not (pixels := _tensor(key, value, ending)).is_floating_point():
        raise ConfigError(f"{key} has dtype {pixels.dtype}. Give what the processor returns.")
    return pixels


def read_grids(key: str, value: object, merge: int) -> Tensor:
    """On the host: each item's frames, and its rows and columns of patches."""
    grids = _tensor(key, value, (3,)).cpu()
    if grids.is_floating_point() or (grids < 1).any() or (grids[:, 1:] % merge).any():
        raise ConfigError(
            f"{key} is {grids.tolist()}. Give positive integers, with rows and columns that "
            f"divide by {merge}, as the model's processor does."
        )
    return grids.long()


@attrs.frozen
class Patches:
    """Qwen's images or videos: the patches of all in one tensor, and a grid for each."""

    keys: tuple[str, str]
    width: int
    merge: int

    def split(self, pixels: object, grids: object) -> Iterator[tuple[Tensor, Tensor]]:
        patches = _pixels(self.keys[0], pixels, (self.width,))
        each = read_grids(self.keys[1], grids, self.merge)
        if len(patches) != sum(sizes := each.prod(1).tolist()):
            raise ConfigError(
                f"{self.keys[0]} has {len(patches)} patches, and {self.keys[1]} makes it "
                f"{sum(sizes)}. Give both as the model's processor returns them."
            )
        return zip(patches.split(sizes), each, strict=True)

    def rows(self, patches: Tensor, _grid: Tensor) -> int:
        return len(patches) // self.merge**2

    def forward(self, tower: Any, items: Items) -> list[Tensor]:
        """The tokens' embeddings, and then what Qwen3-VL adds to them after its first layers."""
        patches, grids = zip(*items, strict=True)
        pixels = torch.cat([each.to(tower.dtype) for each in patches])
        output = tower(pixels, grid_thw=torch.stack(grids))
        if isinstance(output, Tensor):  # this and the next are from transformers 4
            return [output]
        if isinstance(output, tuple):
            return [output[0], *output[1]]
        return [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]


@attrs.frozen
class Squares:
    """Gemma's images, which all have one shape."""

    shape: tuple[int, int, int]

    def split(self, pixels: object) -> Iterator[tuple[Tensor]]:
        return zip(_pixels(IMAGE_KEYS[0], pixels, self.shape))

    def forward(self, tower: Any, items: Items) -> Tensor:
        dtype = tower.multi_modal_projector.mm_input_projection_weight.dtype
        pixels = torch.stack([image.to(dtype) for (image,) in items])
        hidden = tower.vision_tower(pixel_values=pixels).last_hidden_state
        rows: Tensor = tower.multi_modal_projector(hidden).flatten(0, 1)
        # The first layer scales all of its input, and transformers only the text's embeddings.
        return rows / torch.tensor(rows.size(1) ** 0.5, dtype=dtype)
