"""Bring each microbatch's ids to the two probes of a chunk."""

import contextlib
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from pgkit.collections.resolve import get_pg_rank, get_pg_size
from pgkit.errors import ConfigError
from pgkit.models.record import ModelExtension, Pick, record_of
from pgkit.protocols import Chunk, Config, Optimizer
from pgkit.training.model_settings import setting_that_skips_hooks
from pgkit.upstream.megatron.decoder import PreDecoderHook
from pgkit.upstream.megatron.language_models import final_norm
from pgkit.upstream.torch.copies import to_device
from pgkit.witness.ids import (
    NO_ID,
    SharedIds,
    check_range,
    check_shape,
    check_tensor,
    like_activations,
)
from pgkit.witness.probe import Probe
from pgkit.witness.recorder import Recorder

_IGNORED_LABEL = -100


@attrs.frozen
class _Checked:
    """Ids known to be in range. Looking again would make the host wait for the GPU.

    Attributes:
        counted: The same, with none for each token that does not count in the loss.
    """

    ids: Tensor | SharedIds
    counted: Tensor


@attrs.define(eq=False)
class WitnessExtension(ModelExtension):
    """Takes `witness_ids` out of a chunk's arguments, and brings them to its two probes.

    The last chunk's tail also sees the model's output, since the head may stop a gradient.

    Attributes:
        counted: As in `_Checked`, if the caller has said which tokens count.
        of_output: The ids as [batch, sequence], not split by sequence parallelism.
        at_output: The hook on the chunk. A lasting one would have `train_step` make whole logits.
        entry_seen: Whether the last layer's output is being watched in this pass.
    """

    recorder: Recorder
    head: Probe
    tail: Probe
    ids: Tensor | SharedIds | None = None
    bounds: Tensor | None = None
    counted: Tensor | None = None
    of_output: Tensor | None = None
    at_output: RemovableHandle | None = None
    entry_seen: bool = False

    def attach(self, chunk: Chunk) -> None:
        record_of(chunk).extensions.append(self)
        chunk.register_forward_pre_hook(self._take_ids, with_kwargs=True)
        PreDecoderHook(chunk, self._before_decoder).attach(contextlib.ExitStack())
        chunk.decoder.register_forward_hook(self._after_decoder)
        if (norm := final_norm(chunk)) is not None:
            norm.register_forward_pre_hook(self._before_final_norm)

    @property
    def _is_last(self) -> bool:
        return self.tail.place == len(self.recorder.ledger.masks) - 1

    def state_modules(self) -> list[torch.nn.Module]:
        return [self.recorder, self.head, self.tail]

    def watch(self, optimizer: Optimizer) -> None:
        self.recorder.watch(optimizer)

    def deferring_reads(self) -> contextlib.AbstractContextManager[object]:
        return self.recorder.deferring_reads()

    def finish_reads(self) -> None:
        self.recorder.finish_reads()

    def check_microbatch(self, chunk: Chunk, microbatch: Mapping[str, Any], kept: Tensor) -> None:
        check_schedule(chunk.config)
        if not (self.head.rows.requires_grad and self.tail.rows.requires_grad):
            raise ConfigError("the witness is frozen. Freeze parameters before install_witness.")
        if (given := microbatch.get("witness_ids")) is not None:
            ids = check_tensor(given).cpu()
            check_shape(ids, microbatch["input_ids"].shape)
            check_range("witness_ids", ids.flatten()[kept], len(self.head.rows))

    def inputs(
        self, microbatch: Mapping[str, Any], pick: Pick, copies: tuple[Tensor, Tensor] | None
    ) -> dict[str, object]:
        if (given := microbatch.get("witness_ids")) is None:
            return {}
        ids = counted = to_device(given.long(), self.recorder.groups.device)
        for name, left_out in (("labels", _IGNORED_LABEL), ("loss_mask", 0)):
            if (values := microbatch.get(name)) is not None:
                counted = counted.masked_fill(to_device(values == left_out, ids.device), NO_ID)
        if copies is None:
            return {"witness_ids": _Checked(pick(ids, NO_ID), pick(counted, NO_ID))}
        tokens, slots = (to_device(each, ids.device) for each in copies)
        shared = SharedIds(ids.flatten()[tokens], slots)
        return {"witness_ids": _Checked(shared, counted.flatten()[tokens])}

    def loss_is_detached(self) -> None:
        if self.counted is not None:
            self.counted.fill_(NO_ID)

    def _take_ids(self, chunk: Chunk, args: object, kwargs: dict[str, Any]) -> Any:
        kwargs = dict(kwargs)
        ids = kwargs.pop("witness_ids", None)
        self.bounds, self.counted, self.of_output, self.entry_seen = None, None, None, False
        if isinstance(ids, _Checked):
            self.counted = ids.counted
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
            if self._is_last and ids is not None and self.at_output is None:
                self.at_output = chunk.register_forward_hook(self._after_chunk, always_call=True)
        return args, kwargs

    def _before_decoder(self, chunk: Chunk, hidden: Tensor) -> Any:
        groups = self.recorder.groups
        sp = groups.tp if chunk.config.sequence_parallel else None
        if isinstance(self.ids, SharedIds):
            self.ids = self.ids.within(get_pg_rank(sp) * len(hidden), len(hidden))
        elif self.ids is not None:
            ids = like_activations(self.ids, hidden.shape, groups.cp, sp, self.bounds)
            ids = to_device(ids, hidden.device)
            self.ids, self.of_output = ids.chunk(get_pg_size(sp))[get_pg_rank(sp)], ids.T
        return self.head(hidden, self.ids)

    def _before_final_norm(self, norm: object, args: tuple[Tensor, ...]) -> None:
        if args:
            self._watch_entry(args[0])

    def _watch_entry(self, hidden: Tensor) -> None:
        if self._is_last and self.ids is not None and not self.entry_seen:
            self.recorder.watch_entry(hidden, self.ids)
            self.entry_seen = True

    def _after_decoder(self, decoder: object, args: object, hidden: Tensor) -> object:
        self._watch_entry(hidden)
        ids, self.ids = self.ids, None
        return self.tail(hidden, ids)

    def _after_chunk(self, chunk: Chunk, args: object, output: object) -> object:
        assert self.at_output is not None
        self.at_output.remove()
        self.at_output = None
        if not (isinstance(output, Tensor) and output.requires_grad):
            return output
        if self.counted is not None:
            self.counted = to_device(self.counted, output.device)
            return self.tail(output, self.counted, counted=True)
        by_token = self.of_output is not None and output.shape[:2] == self.of_output.shape
        return self.tail(output, self.of_output) if by_token else output


def check_schedule(config: Config) -> None:
    if setting := setting_that_skips_hooks(config):
        raise ConfigError(
            f"With {setting}, the schedule does not call the model's forward, so it cannot carry "
            "witness_ids. Turn that off, or train without a witness."
        )
