"""Put a witness on a stock model, through hooks."""

import functools
from typing import Any

import attrs
import torch
from torch import Tensor

from pgkit._core.collective import Collective
from pgkit._core.compat.megatron.bystanders import setting_that_skips_hooks
from pgkit._core.compat.megatron.wrappers import Model, chunks_of, is_ddp, require_on_device, unwrap
from pgkit._core.groups.collection import members_of
from pgkit._core.groups.resolve import collection_to_tell, resolve_collection
from pgkit._errors import ConfigError
from pgkit.collections import ProcessGroupCollection
from pgkit.training import register_pre_decoder_hook
from pgkit.training._batch import Item, input_checks
from pgkit.training._microbatch import Microbatch
from pgkit.training._placement import Split
from pgkit.training._schedule import extra_inputs
from pgkit.witness._ids import NO_ID, check_range, check_tensor, like_activations
from pgkit.witness._ledger import Ledger, max_stages
from pgkit.witness._probe import Probe
from pgkit.witness._recorder import Recorder
from pgkit.witness._witness import Witness, is_whole

MAX_CAPACITY = 2**24


def install_witness(
    model: Model, capacity: int, *, groups: ProcessGroupCollection | None = None
) -> Witness:
    """Add a witness before and after the decoder of every chunk. All members call it.

    The model's `forward`, and the microbatches of `train_step`, then take `witness_ids`: a
    [batch, sequence] tensor with each token's sample id, or -1 for none. No output changes.

    Args:
        model: This rank's `GPTModel` chunks before DDP wraps them, as from
            `get_model(..., wrap_with_ddp=False)`.
        capacity: How many ids there are before they are reused, at most 2**24.
        groups: The model's collection.

    Raises:
        ConfigError: On every member, if the model is in DDP already, has a witness, or has a
            schedule that cannot carry ids. The model is then unchanged.
    """
    given, groups = groups, collection_to_tell(groups, model)
    Collective(members_of(groups)).require_same_number(
        "install a witness",
        "The witness's capacity",
        lambda: _checked_capacity(chunks_of(model), capacity, resolve_collection(given, model)),
    )

    chunks = [unwrap(chunk) for chunk in chunks_of(model)]
    config, pp, capacity = chunks[0].config, groups.pp, int(capacity)
    stages, peer = pp.size() * len(chunks), (groups.tp.rank(), groups.dp_cp.rank())
    ledger = Ledger(capacity, stages, max_stages(config.num_layers), (pp.rank(), *peer))
    recorder = Recorder(ledger.to(groups.device), [], groups)
    for number, chunk in enumerate(chunks):
        stage = number * pp.size() + pp.rank()
        # In the weights' dtype, the rows share their buffer and need no collective of their own.
        rows = torch.zeros(capacity, dtype=config.params_dtype, device=groups.device)
        head, tail = (
            Probe(2 * stage + end, rows.clone(), peer, sequence_parallel=config.sequence_parallel)
            for end in range(2)
        )
        recorder.probes += [head, tail]
        _add_around_decoder(chunk, head, tail)
        _Carrier(recorder, head, tail).hook(chunk)
        input_checks[chunk] = functools.partial(_check_microbatch, capacity)
        extra_inputs[chunk] = _ids_of_item
    chunks[0].add_module("witness", recorder)
    return Witness(recorder)


@attrs.frozen
class _Checked:
    """Ids known to be in range. Looking again would make the host wait for the GPU."""

    ids: Tensor


@attrs.define(eq=False)
class _Carrier:
    """Takes `witness_ids` out of a chunk's arguments, and brings them to its two probes."""

    recorder: Recorder
    head: Probe
    tail: Probe
    ids: Tensor | None = None
    bounds: Tensor | None = None

    def hook(self, chunk: Any) -> None:
        chunk.register_forward_pre_hook(self._take_ids, with_kwargs=True)
        register_pre_decoder_hook(chunk, self._before_decoder)
        chunk.decoder.register_forward_hook(self._after_decoder)

    def _take_ids(self, chunk: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        kwargs = dict(kwargs)
        ids, self.bounds = kwargs.pop("witness_ids", None), None
        if isinstance(ids, _Checked):
            ids = ids.ids
        elif ids is not None:
            ids = check_tensor(ids).clone()  # the caller may refill its tensor before backward
            check_range("witness_ids", ids, len(self.head.rows))
        if packed := kwargs.get("packed_seq_params"):
            padded = packed.cu_seqlens_q_padded
            self.bounds = packed.cu_seqlens_q if padded is None else padded
        self.ids = ids
        if torch.is_grad_enabled():
            self.recorder.begin_pass()
        return args, kwargs

    def _before_decoder(self, chunk: Any, hidden: Tensor) -> Any:
        if self.ids is not None:
            groups, scattered = self.recorder.groups, chunk.config.sequence_parallel
            split = Split(groups.cp.size(), groups.cp.rank(), groups.tp.size() if scattered else 1)
            sp_rank = groups.tp.rank() if scattered else 0
            ids = like_activations(self.ids, hidden.shape, split, sp_rank, self.bounds)
            self.ids = ids.to(hidden.device)
        return self.head(hidden, self.ids)

    def _after_decoder(self, decoder: Any, args: Any, hidden: Tensor) -> Any:
        ids, self.ids = self.ids, None
        return self.tail(hidden, ids)


def _add_around_decoder(chunk: Any, head: Probe, tail: Probe) -> None:
    """DDP overlaps its buckets on the belief that modules are registered in the order they run."""
    children = list(chunk.named_children())
    start = [name for name, _ in children].index("decoder")
    later = children[start:]
    for name, _ in later:
        delattr(chunk, name)
    for name, child in [("witness_head", head), later[0], ("witness_tail", tail), *later[1:]]:
        chunk.add_module(name, child)


def _checked_capacity(chunks: list[Any], capacity: int, groups: ProcessGroupCollection) -> int:
    if not is_whole(capacity) or not 1 <= capacity <= MAX_CAPACITY:
        raise ConfigError(f"capacity={capacity!r}: give an int from 1 to {MAX_CAPACITY}.")
    require_on_device(chunks)
    for chunk in chunks:
        inner = unwrap(chunk)
        if is_ddp(chunk) or any(hasattr(p, "main_grad") for p in chunk.parameters()):
            raise ConfigError(
                "install_witness comes too late: DDP has wrapped the model and would ignore it. "
                "Call get_model(..., wrap_with_ddp=False), then install_witness, then wrap_model."
            )
        if not isinstance(getattr(inner, "decoder", None), torch.nn.Module):
            raise ConfigError(f"{type(inner).__name__} has no .decoder. Pass a GPTModel.")
        if hasattr(inner, "witness_head"):
            raise ConfigError("The model has a witness already. Use the one that was returned.")
        _check_schedule(inner.config)
    config = unwrap(chunks[0]).config
    if len(chunks) != (wanted := config.virtual_pipeline_model_parallel_size or 1):
        raise ConfigError(
            f"install_witness got {len(chunks)} chunks, and each rank has {wanted}. "
            "Pass the list of all of this rank's chunks."
        )
    if (stages := wanted * groups.pp.size()) > (limit := max_stages(config.num_layers)):
        raise ConfigError(
            f"The model has {stages} stages, and a witness on {config.num_layers} layers tells at "
            f"most {limit} apart. Leave fewer stages empty."
        )
    return int(capacity)


def _check_schedule(config: Any) -> None:
    if setting := setting_that_skips_hooks(config):
        raise ConfigError(
            f"With {setting}, the schedule does not call the model's forward, so it cannot carry "
            "witness_ids. Turn that off, or train without a witness."
        )


def _check_microbatch(capacity: int, microbatch: Microbatch, chunk: Any) -> None:
    _check_schedule(chunk.config)
    if not all(probe.rows.requires_grad for probe in (chunk.witness_head, chunk.witness_tail)):
        raise ConfigError("the witness is frozen. Freeze parameters before install_witness.")
    if (given := microbatch.given.get("witness_ids")) is None:
        return
    ids, shape = check_tensor(given).cpu(), microbatch.input_ids.shape
    if ids.shape != shape:
        raise ConfigError(
            f"witness_ids has shape {list(ids.shape)}. Give it that of input_ids, {list(shape)}."
        )
    check_range("witness_ids", ids.flatten()[microbatch.kept], capacity)


def _ids_of_item(item: Item) -> dict[str, Any]:
    if item.microbatch is None or (ids := item.microbatch.given.get("witness_ids")) is None:
        return {}
    return {"witness_ids": _Checked(item.placement.pick(ids.long(), NO_ID))}
