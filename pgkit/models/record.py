"""What pgkit knows about a model, and how a feature extends one."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import attrs
import torch
from torch import Tensor

from pgkit.errors import ConfigError
from pgkit.models.host import Offloaded
from pgkit.protocols import Chunk, Model, Optimizer
from pgkit.upstream.megatron.converted import Origin, origin_of
from pgkit.upstream.megatron.wrappers import chunks_of, gather_parameters, is_ddp, unwrap

Pick = Callable[[Tensor, int], Tensor]
_ATTRIBUTE = "_pgkit"


class ModelExtension(Protocol):
    """What a feature adds to one chunk. It subclasses this, and overrides what it needs.

    `copy.deepcopy` of the chunk copies its extensions, so their hooks must be bound methods.
    """

    def state_modules(self) -> Sequence[torch.nn.Module]:
        """The chunk's modules whose state is about the run: it is saved, but is no weight."""
        return ()

    def check_microbatch(
        self, chunk: Chunk, microbatch: Mapping[str, object], kept: Tensor
    ) -> None:
        """Raise `ConfigError` before any pass. `kept` has the flat indices of the real tokens."""
        return

    def inputs(
        self, microbatch: Mapping[str, object], pick: Pick, copies: tuple[Tensor, Tensor] | None
    ) -> Mapping[str, object]:
        """Further arguments of `forward`. `pick(values, fill)` gives this rank's tokens' values.

        Where samples share tokens, `copies` has the flat index and the slot of each copy on this
        rank that its own sample's loss depends on.
        """
        return {}

    def loss_is_detached(self) -> None:
        """Called before backward, if the latest pass's loss does not depend on the model."""
        return

    def watch(self, optimizer: Optimizer) -> None:
        """Called with each optimizer that trains the chunk, maybe more than once."""
        return

    def deferring_reads(self) -> contextlib.AbstractContextManager[object]:
        """Entered around a step's `optimizer.step()`. Reads of a GPU can await `finish_reads`."""
        return contextlib.nullcontext()

    def finish_reads(self) -> None:
        """All members call it after the wait for the norm, before any weight changes.

        It is called again once the step has been taken or skipped.
        """
        return

    def weights_changed(self) -> None:
        """Called after anything but an optimizer has written to the chunk's weights."""
        return


class Pending(Protocol):
    """Gradients that wait for `optimizer_step`."""

    def forget(self) -> None: ...


@attrs.define(eq=False)
class ChunkRecord:
    """It lives in the unwrapped chunk. A deep copy of that has its own, and a pickle has none.

    Attributes:
        optimizers: All that `get_optimizer` has made for it.
        call_on_samples: During a pass that shares prefixes, calls a hook with the samples whole.
    """

    chunk: "weakref.ref[torch.nn.Module]"
    offloaded_params: Offloaded | None = None
    offloaded_grads: Offloaded | None = None
    extensions: list[ModelExtension] = attrs.Factory(list)
    pending: Pending | None = None
    optimizers: "list[weakref.ref[Optimizer]]" = attrs.Factory(list)
    call_on_samples: Callable[..., Tensor] | None = None

    @property
    def origin(self) -> Origin | None:
        """The Hugging Face model that the chunk's config was converted from."""
        return origin_of(getattr(self.chunk(), "config", None))

    def __deepcopy__(self, memo: dict[int, object]) -> "ChunkRecord":
        chunk = self.chunk()
        assert chunk is not None
        twins: list[Tensor] = [copy.deepcopy(parameter, memo) for parameter in chunk.parameters()]
        for parameter, twin in zip(chunk.parameters(), twins, strict=True):
            # torch's copy of a parameter lacks the marks by which Megatron reduces and splits it.
            marks = vars(parameter).items()
            vars(twin).update({name: v for name, v in marks if isinstance(v, int | str)})
        away = self.offloaded_params and Offloaded(self.offloaded_params.device, loose=twins)
        copied, extensions = copy.deepcopy((chunk, self.extensions), memo)
        return ChunkRecord(weakref.ref(copied), away, extensions=extensions)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


@attrs.define(eq=False)
class OptimizerRecord:
    """torch's optimizers have `offloaded`, and the Megatron optimizer around them `watchers`."""

    offloaded: Offloaded | None = None
    watchers: list[object] = attrs.Factory(list)
    unfinished_write: Callable[[], None] | None = None

    def finish_write(self) -> None:
        """Store the tensor of its state, if any, that waits in fp32 for further pieces."""
        finish, self.unfinished_write = self.unfinished_write, None
        if finish:
            finish()


def record_of(chunk: torch.nn.Module) -> ChunkRecord:
    chunk = unwrap(chunk)
    record: ChunkRecord | None = vars(chunk).get(_ATTRIBUTE)
    if record is None or record.chunk() is None:
        record = vars(chunk)[_ATTRIBUTE] = ChunkRecord(weakref.ref(chunk))
    return record


def optimizer_record(optimizer: object) -> OptimizerRecord:
    record: OptimizerRecord = vars(optimizer).setdefault(_ATTRIBUTE, OptimizerRecord())
    return record


def extensions_of(model: Model) -> list[ModelExtension]:
    return [each for chunk in chunks_of(model) for each in record_of(chunk).extensions]


def state_modules(model: Model) -> set[torch.nn.Module]:
    """All the modules of the model's extensions that hold no weights."""
    roots = (root for extension in extensions_of(model) for root in extension.state_modules())
    return {module for root in roots for module in root.modules()}


def state_tensors(model: Model) -> set[Tensor]:
    return {t for m in state_modules(model) for t in (*m.parameters(), *m.buffers())}


def sync_params(model: Model) -> None:
    """Make every parameter that of the latest optimizer step. Features use `ModelView.read`."""
    for chunk in chunks_of(model):
        if not is_offloaded(chunk):  # a chunk is brought up to date as it is offloaded
            gather_parameters(chunk)


def is_offloaded(model: Model) -> bool:
    return any(record_of(chunk).offloaded_params for chunk in chunks_of(model))


def require_on_device(model: Model) -> None:
    if is_offloaded(model):
        raise ConfigError("The model is offloaded. Call load_megatron_param_and_grad() first.")


def require_trainable(model: Model) -> list[Chunk]:
    chunks = chunks_of(model)
    if not all(map(is_ddp, chunks)):
        raise ConfigError("Training needs a model in DDP. Pass it through wrap_model() first.")
    require_on_device(chunks)
    if any(record_of(chunk).offloaded_grads for chunk in chunks):
        raise ConfigError(
            "The gradients are offloaded. Call load_megatron_param_and_grad(load_grad=True) first."
        )
    return chunks
