"""Put PEFT's adapters on a loaded model."""

import contextlib
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import attrs
import torch

from pgkit.arguments import Json
from pgkit.collections import ProcessGroupCollection
from pgkit.errors import ConfigError
from pgkit.families.architecture import Architecture
from pgkit.families.fields import read_json
from pgkit.families.peft_config import read_peft_config
from pgkit.families.peft_multimodal import (
    for_text_model,
    is_for_whole_model,
    root_in_multimodal,
    root_of_saved,
)
from pgkit.families.peft_targets import PREFIX, TEXT_ROOT, Target, adapter_weights, targets_of
from pgkit.families.weights import Placed
from pgkit.hf.errors import PretrainedError
from pgkit.hf.files import Files, TensorHeader, read_headers
from pgkit.hf.pretrained import address_of_shard
from pgkit.hf.source import ADAPTER_CONFIG, ADAPTER_FILE, Stamps, stamps_in
from pgkit.models.heads import own_head
from pgkit.models.lora import Adapter, Lora, Site, as_base_model, keep_base_head, lora_of
from pgkit.models.parts import LANGUAGE, Parts
from pgkit.models.record import record_of
from pgkit.protocols import Chunk, Model
from pgkit.rng.seeds import derive_seed
from pgkit.tensors.optimizer import weight_name
from pgkit.tensors.shard import Shard
from pgkit.tensors.sketch import sketches
from pgkit.tensors.view import ModelView
from pgkit.upstream.torch.copies import to_device


@contextlib.contextmanager
def adapter_disabled(model: Model | Parts) -> Iterator[None]:
    """Inside the block, a LoRA model is its base model, which RL can use as its reference.

    It does not communicate, so enter it on every rank. As in PEFT, a head has the weights that it
    had without the adapter. Encoders stay as they are, also if they are trained.

    Raises:
        ConfigError: The model has no adapter.
    """
    if isinstance(model, Parts):
        model = model.parts[LANGUAGE].chunks
        if not model:  # this rank has only encoders
            yield
            return
    if lora_of(model) is None:
        raise ConfigError("The model has no adapter. Load it with from_pretrained(lora=...).")
    with as_base_model(model):
        yield


@attrs.frozen(eq=False)
class LoraRequest:
    """PEFT's fields and, for a saved adapter, its folder and its tensors."""

    config: Json
    folder: Path | None = None
    headers: dict[str, TensorHeader] = attrs.Factory(dict)
    stamps: Stamps = attrs.Factory(dict)
    nested: bool = False

    @classmethod
    def read(cls, lora: object) -> Self:
        if not isinstance(lora, str | os.PathLike):
            return cls(read_peft_config(lora))
        folder = Path(lora).expanduser()
        stamps, config = stamps_in(folder), read_peft_config(read_json(folder / ADAPTER_CONFIG))
        request = cls(config, folder, read_headers([folder / ADAPTER_FILE]), stamps)
        if config["task_type"] in ("SEQ_CLS", "TOKEN_CLS") and not request.head:
            raise PretrainedError(
                f"{folder} has task_type={config['task_type']!r}, and lacks the head that was "
                "trained with it, score.weight. Save the adapter again."
            )
        return request

    def in_text_names(self, model: Architecture, *, multimodal: bool) -> Self:
        """The config names modules as PEFT sees them, and pgkit builds only the text model."""
        if self.folder:
            root = root_of_saved([header.name for header in self.headers.values()])
        else:
            root = root_in_multimodal(model, self.config) if multimodal else TEXT_ROOT
        nested = multimodal and is_for_whole_model(model, root)
        return attrs.evolve(self, config=for_text_model(model, self.config, root), nested=nested)

    @property
    def head(self) -> TensorHeader | None:
        return self.headers.get(f"{PREFIX}score.weight")

    def files(self, model: Architecture) -> Files | None:
        """It also refuses a config that does not fit the model."""
        weights = adapter_weights(
            model if self.head else attrs.evolve(model, labels=0), self.config
        )
        if apart := next((name for name in self.headers if ".experts.0." in name), None):
            raise PretrainedError(
                f"{self.folder} has {apart}: an adapter for each expert, as PEFT wrote them under "
                "transformers 4. Load and save it with PEFT under transformers 5, which fuses them."
            )
        return Files.check(self.headers, weights, str(self.folder)) if self.folder else None


def add_adapters(
    chunks: list[Chunk],
    shards: list[Shard],
    model: Architecture,
    lora: Lora,
    groups: ProcessGroupCollection,
    seed: int,
) -> None:
    """Freeze all but the head, and add the adapters. It does not communicate."""
    if model.shared_ffn and chunks[0].config.moe_shared_expert_overlap:
        raise ConfigError("moe_shared_expert_overlap=True would bypass LoRA. Leave it out.")
    if model.expert_bias and (rate := chunks[0].config.moe_router_bias_update_rate):
        raise ConfigError(
            f"moe_router_bias_update_rate={rate} would change the base under LoRA. Leave it out."
        )
    for chunk in chunks:
        chunk.requires_grad_(False)
        if head := own_head(chunk):
            head.requires_grad_(True)
        record_of(chunk).extensions.append(lora)
    keep_base_head(chunks)
    frozen = (s for s in shards if s.tensor.is_floating_point() and not s.owner.requires_grad)
    lora.base.update(sketches({(weight_name(s), s.box): (s.tensor, s.box) for s in frozen}))
    modules = (module for chunk in chunks for module in chunk.modules())
    hosts: dict[torch.Tensor, tuple[torch.nn.Module, str]]
    hosts = {p: (m, name) for m in modules for name, p in m.named_parameters(recurse=False)}
    at = defaultdict(list)
    for shard in shards:
        at[address_of_shard(shard)].append(shard)
    split = bool(chunks[0].config.sequence_parallel)
    config = lora.config
    for target in targets_of(model, config):
        held = defaultdict(list)
        for placed in target.placed:
            for shard in at[placed.address]:
                held[shard.owner].append((placed, shard))
        for owner, parts in held.items():
            (host, attribute), (placed, shard) = hosts[owner], parts[0]
            of_expert, device, rows = placed.row.per_expert, groups.device, _rows(target, parts)
            site = Site(
                attribute,
                "whole" if placed.row.split is None else "row" if placed.row.split else "column",
                (to_device(rows[0], device), to_device(rows[1], device)),
                rows,
                shard.box.offset[-1],
                groups.expt_tp if of_expert else groups.tp,
                split and not of_expert,
                of_expert,
            )
            own_seed = derive_seed(seed, "lora", target.name, placed.address.expert or 0)
            a, b = (
                each.to(device) for each in _drawn(target, config["init_lora_weights"], own_seed)
            )
            Adapter(site, a, b, target.scale, config["lora_dropout"]).attach(host, target.key)


def changed_base(view: ModelView) -> set[str]:
    """The keys of this rank's frozen weights that are not those that `from_pretrained` loaded."""
    base = lora.base if (lora := lora_of(view.chunks)) else {}
    loaded = {s: base[place] for s in view.weights() if (place := (weight_name(s), s.box)) in base}
    return {
        shard.key
        for shard, present in sketches({s: (s.tensor, s.box) for s in loaded}).items()
        if not (present.agrees_with(loaded[shard]) or present.is_rounding_of(loaded[shard]))
    }


def _rows(target: Target, parts: list[tuple[Placed, Shard]]) -> tuple[torch.Tensor, torch.Tensor]:
    theirs = torch.full((len(parts[0][1].owner),), -1)
    for placed, shard in parts:
        _, box, view = shard.unstacked()
        first = (view.data_ptr() - shard.owner.data_ptr()) // shard.owner[0].nbytes
        rows = target.rows_in(placed)[box.offset[0] :][: len(view)]
        theirs[first : first + len(view)] = torch.tensor(rows)
    own = (theirs >= 0).nonzero().flatten()
    return own, theirs[own]


def _drawn(target: Target, start: object, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """From PEFT's distributions."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(rows: int, columns: int) -> torch.Tensor:
        bound = 1 / math.sqrt(columns)
        return torch.empty(rows, columns).uniform_(-bound, bound, generator=generator)

    a = uniform(target.rank, target.inputs)
    if start == "gaussian":
        a.normal_(std=1 / target.rank, generator=generator)
    return a, (torch.zeros if start else uniform)(target.outputs, target.rank)
