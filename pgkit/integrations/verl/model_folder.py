"""What transformers makes of the other things in a model's folder."""

import filecmp
import logging
from pathlib import Path

import torch
import torch.distributed as dist

from pgkit.collections import ProcessGroupCollection
from pgkit.hf.source import ADAPTER_CONFIG, ADAPTER_FILE, INDEX, SINGLE, VALUE_HEADS, files_listed
from pgkit.models.lora import lora_of
from pgkit.protocols import Model
from pgkit.reshard import Resharder
from pgkit.tensors.view import ModelView
from pgkit.upstream.megatron.wrappers import chunks_of

_log = logging.getLogger("pgkit.verl")


def has_other_adapter(folder: Path, lora: object) -> bool:
    """`lora` is what `from_pretrained` is to get. With `use_shm`, the folder is a copy."""
    if not (folder / ADAPTER_CONFIG).exists():
        return False
    if not isinstance(lora, str):
        return True
    return not filecmp.cmp(folder / ADAPTER_FILE, Path(lora, ADAPTER_FILE), shallow=False)


def note_choices(folder: Path, *, merges: bool, is_critic: bool) -> None:
    if dist.get_rank() != 0:
        return
    if merges:
        _log.warning("The adapter in %s is merged into the model beside it.", folder)
    if (folder / SINGLE).exists() and (folder / INDEX).exists():
        names = files_listed(folder / INDEX)
        if SINGLE not in names and any((folder / name).exists() for name in names):
            _log.warning("%s has two sets of weights. %s comes before %s.", folder, SINGLE, INDEX)
    for name in VALUE_HEADS if is_critic else ():
        if (folder / name).exists():
            _log.warning("Skipped %s, as transformers does.", folder / name)


def take_merged(adapted: Model, model: Model, groups: ProcessGroupCollection) -> None:
    """Both are of one folder, and not in DDP. An adapter that `model` has stays as it is."""
    if not lora_of(model):
        with Resharder(adapted, model) as moving:
            moving.run()
        return
    merges = ModelView.of(adapted, groups).read()
    for source, target in zip(chunks_of(adapted), chunks_of(model), strict=True):
        own: dict[str, torch.Tensor] = dict(target.named_parameters())
        for name, parameter in source.named_parameters():
            if merge := merges.get(parameter):
                merge.copy(own[name].detach(), merge.weight)
