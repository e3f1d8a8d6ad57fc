"""Bring each microbatch's ids to the two probes of a chunk."""

import contextlib
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from pgkit._core.compat.megatron.decoder import PreDecoderHook
from pgkit._core.compat.megatron.model_settings import setting_that_skips_hooks
from pgkit._core.model import ModelExtension, Pick, record_of
from pgkit._core.protocols import Chunk, Config, Optimizer
from pgkit._errors import ConfigError
from pgkit.witness._ids import NO_ID, check_range, check_shape, check_tensor, like_activations
from pgkit.witness._probe import Probe
from pgkit.witness._recorder import Recorder


@attrs.frozen
class _Checked:
    """Ids known to be in range. Looking again would make the host wait for the GPU."""

    ids: Tensor


@attrs.define(eq=False)
class WitnessExtension(ModelExtension):
    """Takes `witness_ids` out of a chunk's arguments, and brings them to its two probes."""

    recorder: Recorder
    head: Probe
    tail: Probe
    ids: Tensor | None = None
    bounds: Tensor | None = None

    def attach(self, chunk: Chunk) -> None:
        record_of(chunk).extensions.append(self)
        chunk.register_forward_pre_hook(self._take_ids, with_kwargs=True)
        PreDecoderHook(chunk, self._before_decoder).attach(contextlib.ExitStack())
        chunk.decoder.register_forward_hook(self._after_decoder)

    def state_modules(self) -> list[torch.nn.Module]:
        return [self.recorder, self.head, self.tail]

    def watch(self, optimizer: Optimizer) -> None:
        self.recorder.watch(optimizer)

    def check_microbatch(self, chunk: Chunk, microbatch: Mapping[str, Any], kept: Tensor) -> None:
        check_schedule(chunk.config)
        if not (self.head.rows.requires_grad and self.tail.rows.requires_grad):
            raise ConfigError("the witness is frozen. Freeze parameters before install_witness.")
        if (given := microbatch.get("witness_ids")) is not None:
            ids = check_tensor(given).cpu()
            check_shape(ids, microbatch["input_ids"].shape)
            check_range("witness_ids", ids.flatten()[kept], len(self.head.rows))

    def inputs(self, microbatch: Mapping[str, Any], pick: Pick) -> dict[str, object]:
        ids = microbatch.get("witness_ids")
        return {} if ids is None else {"witness_ids": _Checked(pick(ids.long(), NO_ID))}

    def _take_ids(self, chunk: Chunk, args: object, kwargs: dict[str, Any]) -> Any:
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

    def _before_decoder(self, chunk: Chunk, hidden: Tensor) -> Any:
        if self.ids is not None:
            groups = self.recorder.groups
            sp = groups.tp if chunk.config.sequence_parallel else None
            ids = like_activations(self.ids, hidden.shape, groups.cp, sp, self.bounds)
            self.ids = ids.to(hidden.device)
        return self.head(hidden, self.ids)

    def _after_decoder(self, decoder: object, args: object, hidden: Tensor) -> object:
        ids, self.ids = self.ids, None
        return self.tail(hidden, ids)


def check_schedule(config: Config) -> None:
    if setting := setting_that_skips_hooks(config):
        raise ConfigError(
            f"With {setting}, the schedule does not call the model's forward, so it cannot carry "
            "witness_ids. Turn that off, or train without a witness."
        )
