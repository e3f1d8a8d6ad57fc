"""A new process builds its part of the model alone, and compares it with the run's.

A build with the others sends weights between ranks, and gloo ends a process that is sent more than
it expects. So no other model may get that far. The rehearsal also pays for a first build's imports.
"""

import enum
import gc
import json
import types
from collections import defaultdict

import torch
import torch.distributed as dist
from torch.distributed import Store

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collection import state_of
from pgkit.collections.members import Members
from pgkit.errors import ConfigError
from pgkit.layout import Layout
from pgkit.models.lora import Lora
from pgkit.models.record import extensions_of, record_of, require_trainable
from pgkit.recovery.joining import differences
from pgkit.recovery.replica import Replica
from pgkit.recovery.roster import read
from pgkit.recovery.settings import RunSettings
from pgkit.tensors.optimizer import weight_name
from pgkit.upstream.megatron.wrappers import unwrap
from pgkit.upstream.torch.lone_world import posing_as_fake

_PLAIN = int | float | str | enum.Enum | torch.dtype | None
_FUNCTIONS = types.FunctionType | types.BuiltinFunctionType
# Arguments of Megatron's models that neither the config nor the weights show.
_POSITIONS = ("position_embedding_type", "rotary_base", "rotary_percent", "rotary_scaling")


def publish_build(store: Store, replica: Replica) -> None:
    """Record what `build` has made on the run's first layout."""
    store.set(_key(replica.groups.layout), json.dumps(_describe(replica)))


def rehearse(store: Store, settings: RunSettings) -> None:
    """Raise unless `build` makes here what it made for the run on its first layout."""
    rank, layout, device = dist.get_rank(), settings.layout, settings.device()
    if rank not in layout.ranks:  # a spare plays the first member
        layout = Layout.from_dict(layout.to_dict() | {"ranks": [rank, *layout.ranks[1:]]})
    try:
        create = ProcessGroupCollection.create
        with posing_as_fake(), create(layout, device=device, options=settings.options) as groups:
            state_of(groups).members = Members([rank], device, None, None)  # so files can be read
            own = _describe(Replica(groups, settings.build, 0))
    except Exception as error:
        error.add_note(
            f"Before it joins, rank {rank} calls build alone, on groups of torch's fake backend. "
            "The run goes on without it."
        )
        raise
    gc.collect()
    runs = read(store, _key(layout))  # absent if no rank in this place ever finished a build
    if runs and (found := differences(own, json.loads(runs))):
        raise ConfigError(
            f"Rank {rank} cannot join the run, because its build differs: {found}. Start it with "
            "the same script and arguments as the others."
        )


def _key(layout: Layout) -> str:
    at = layout.coords(dist.get_rank())
    return f"build/{at.pp}/{at.tp}/{at.ep}/{at.expt_tp}"


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, _PLAIN)


def _describe(replica: Replica) -> dict[str, str]:
    chunk = require_trainable(replica.model)[0]
    origin = record_of(chunk).origin
    positions = {name: value for name, value in vars(unwrap(chunk)).items() if name in _POSITIONS}
    lora = next((each for each in extensions_of(chunk) if isinstance(each, Lora)), None)
    sections = {
        "model": vars(chunk.config) | positions,
        "config.json": origin.config if origin else {},
        "adapter": lora.scaling | {"lora_dropout": lora.config["lora_dropout"]} if lora else {},
        "ddp_config": vars(chunk.ddp_config),
        "optimizer": vars(replica.optimizer.config),
        "scheduler": replica.scheduler.state_dict() if replica.scheduler else {},
    }
    terms = {
        f"the {section}'s {name}": str(getattr(value, "__name__", value))
        for section, fields in sections.items()
        for name, value in fields.items()
        if not name.startswith("_") and (isinstance(value, _FUNCTIONS) or _is_plain(value))
    }
    for shard in replica.view.shards():
        kind = "trained" if shard.owner.requires_grad else "fixed"
        terms[shard.key] = f"{list(shard.global_shape)} ({shard.tensor.dtype}, {kind})"
    # An adapter's export requires the frozen weights to be those that this process loaded.
    squares: dict[str, float] = defaultdict(float)
    for shard in replica.view.weights():
        if lora and (sketch := lora.base.get((weight_name(shard), shard.box))):
            squares[f"the sum of squares of the frozen {shard.key}"] += sketch.squares
    return terms | {name: f"{total:.8g}" for name, total in squares.items()}
