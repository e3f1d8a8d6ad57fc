"""`replace_mpu`."""

import contextlib
import copy
import functools
import logging
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import attrs
import torch
import torch.distributed as dist

from pgkit.collections import audit, mpu_arguments
from pgkit.collections.activation import MEGATRON_PATCHES, active_collection
from pgkit.collections.borrowing import groups_by_name
from pgkit.collections.collection import ProcessGroupCollection, close_collection, state_of
from pgkit.collections.communicators import require_distributed
from pgkit.emulation import cpu, cpu_kernels, no_gpu, programs, triton_kernels, two_devices
from pgkit.emulation.engine import supply
from pgkit.errors import ConfigError, GroupError, LayoutError
from pgkit.upstream.megatron import parallel_state, quiet, resuming

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_log = logging.getLogger("pgkit")
_blocks: list["_Replacement"] = []


class _RefusedError(LayoutError, ConfigError, GroupError, AssertionError):
    """Megatron refuses with `RuntimeError` or `AssertionError`, and programs catch those."""


@contextlib.contextmanager
def replace_mpu() -> Iterator[None]:
    """Run a program that was written for `mpu` on a collection, and on CPUs if there is no GPU.

    Inside the block, `mpu.initialize_model_parallel` creates and activates a collection, which
    `ProcessGroupCollection.from_mpu()` returns. `mpu.destroy_model_parallel` closes it, as does the
    end of the block. With no GPU, a request for NCCL gets gloo, CUDA calls land on the CPU, and
    Transformer Engine is supplied in plain torch. Import Megatron's layers of it inside the block.

    ```python
    with pgkit.replace_mpu():
        main()
    ```

    With no GPU, `.cuda()` leaves alone parameters, activations, and what was made on the GPU or
    moved there. It cannot tell where another result was computed, and copies it. `.cpu()` copies,
    but `.to(torch.device("cpu"))` does not, since it looks the same as `.to(other.device)`.
    `torch.device(0)` cannot be redirected: write `torch.device("cuda", 0)`. Nor can a GPU that is
    named inside a TorchScript function.
    """
    if _blocks:
        yield
        return
    block = _Replacement(on_cpu=not torch.cuda.is_available())
    quiet.hide_warnings(on_cpu=block.on_cpu)
    with contextlib.ExitStack() as entered:
        # First, since it looks for the mocks that Megatron has without Transformer Engine.
        entered.enter_context(programs.naming_missing_layers(block.on_cpu))
        if block.on_cpu:
            _say_that_there_is_no_gpu()
            entered.enter_context(resuming.checkpoints_without_extra_state())
            entered.callback(cpu.switch, cpu.switch(False))
            entered.enter_context(supply.supplied())
            entered.enter_context(cpu_kernels.leaving_the_engines_kernels())
            entered.callback(cpu.switch, cpu.switch(True))
            entered.enter_context(no_gpu.stand_ins())
            entered.enter_context(two_devices.told_apart())
            entered.enter_context(triton_kernels.torch_for_triton())
        entered.enter_context(MEGATRON_PATCHES)  # the program may never initialize `mpu`
        entered.enter_context(programs.pickled_tensors())
        if block.on_cpu:
            entered.enter_context(programs.kernels_that_are_on_by_default())
            entered.enter_context(programs.no_flash_attention())
            entered.enter_context(programs.spawned_processes())
        entered.enter_context(
            parallel_state.initializing_a_collection(block.initialize, block.destroy)
        )
        entered.enter_context(programs.built_dataset_helpers())
        _blocks.append(block)
        entered.callback(_blocks.pop)
        entered.push(lambda failed, *_: block.end(abort=bool(failed)))
        yield


@functools.cache
def _say_that_there_is_no_gpu() -> None:
    if not (dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK") or 0)):
        _log.warning(
            "pgkit: there is no GPU, so NCCL is gloo, CUDA calls land on the CPU, and Transformer "
            "Engine is pgkit's, in plain torch."
        )


@attrs.define
class _Replacement:
    """Stands in for Megatron's two functions, and holds the collection between their calls."""

    on_cpu: bool
    groups: ProcessGroupCollection | None = None
    _gpus: str | None = attrs.Factory(lambda: os.environ.get(_VISIBLE))
    _made: list[dist.ProcessGroup] = attrs.Factory(list)
    _active: contextlib.ExitStack = attrs.Factory(contextlib.ExitStack)

    def initialize(self, *args: object, **kwargs: object) -> object:
        audit.note_fallback("initialize_model_parallel")
        signature = parallel_state.initialize_signature()
        call = signature.bind(*args, **kwargs)
        for name in call.arguments.keys() - mpu_arguments.KNOWN_ARGUMENTS:
            if call.arguments[name] != signature.parameters[name].default:
                raise _RefusedError(f"pgkit has no form of {name}. Leave it out, or upgrade pgkit.")
        call.apply_defaults()
        if not (groups := self._create(call.arguments)):
            return None
        self.groups, overrides = groups, parallel_state.take_overrides()
        if call.arguments["virtual_pipeline_model_parallel_size"] == 1:  # a layout has None for it
            overrides = parallel_state.ONE_VIRTUAL_STAGE | overrides
        held = groups_by_name(state_of(groups).roles).values()
        self._made = list(dict.fromkeys(g for g in held if isinstance(g, dist.ProcessGroup)))
        self._active.enter_context(groups.activate())
        parallel_state.finish_initializing(overrides, self._made, groups.layout)
        return None if signature.return_annotation is None else copy.copy(groups)

    def _create(self, arguments: dict[str, Any]) -> ProcessGroupCollection | None:
        """`None` on a rank that `rank_offset` and `local_world_size` leave out."""
        try:
            require_distributed()
            if parallel_state.is_initialized():
                raise GroupError(
                    "The data parallel group is already initialized. Call "
                    "destroy_model_parallel() first."
                )
            if other := programs.shadowing_megatron():
                raise ConfigError(
                    f"The program has put {other} first on sys.path, after another Megatron was "
                    "imported. Put its folder on PYTHONPATH instead."
                )
            if not self.on_cpu and (gpus := os.environ.get(_VISIBLE)) != self._gpus:
                raise ConfigError(
                    f"The program has set {_VISIBLE} to {gpus!r} after pgkit looked for GPUs, and "
                    "CUDA reads it once. Set it before the program starts."
                )
            layout = mpu_arguments.layout_for(arguments, dist.get_world_size())
            options = mpu_arguments.options_for(arguments, layout)
        except (LayoutError, ConfigError, GroupError) as error:
            raise _RefusedError(str(error)) from None
        if dist.get_rank() not in layout.ranks:
            return None
        timeout = timedelta(minutes=arguments["distributed_timeout_minutes"])
        device = "cpu" if self.on_cpu else "cuda"
        return ProcessGroupCollection.create(
            layout, timeout=timeout, device=device, options=options
        )

    def destroy(self) -> None:
        audit.note_fallback("destroy_model_parallel")
        if self.groups is None:
            parallel_state.destroy_all_but(())
        self.end(abort=False)

    def end(self, *, abort: bool) -> None:
        if self.groups is None:
            return
        if active_collection() is not self.groups:
            raise GroupError(
                "destroy_model_parallel() was called inside another collection's activate() "
                "block. Call it after that block."
            )
        parallel_state.destroy_all_but(self._made)
        groups, self.groups, self._made = self.groups, None, []
        self._active.close()
        close_collection(groups, abort=abort)
