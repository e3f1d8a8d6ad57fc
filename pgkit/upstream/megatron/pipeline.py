"""Pipeline messages whose shapes every stage knows beforehand, and that stay in the collection."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from megatron.core.pipeline_parallel import p2p_communication, schedules
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.pipeline_parallel.schedules import get_schedule_table
from megatron.core.transformer import TransformerConfig
from torch.distributed import ProcessGroup

from pgkit.upstream.bindings import Change, with_distributed
from pgkit.upstream.patches import Scope, patch, under


def sends_on_the_world(group: ProcessGroup, config: TransformerConfig) -> bool:
    """Between two stages, Megatron's unbatched messages go one way on torch's default group.

    That group has another timeout and maybe another backend, and is not aborted with a collection.
    """
    return group.size() == 2 and not (config.batch_p2p_comm or config.use_ring_exchange_p2p)


@patch(
    "glue",
    Scope.STEP,
    ".pipeline_parallel.p2p_communication:torch",
    uses=under(
        ".pipeline_parallel.p2p_communication:P2PCommunicator.",
        "_communicate",
        "_communicate_shapes",
    ),
)
def schedule_settings(
    config: TransformerConfig,
    shapes: Sequence[tuple[int, int]],
    in_place_of_world: ProcessGroup | None,
) -> list[Change]:
    """Sets `variable_seq_lengths` for stages that are told the shapes beforehand, and moves
    unbatched messages between two stages from the world's group to one of their own. On the
    pipeline's group, NCCL would make the two directions take turns."""
    changes: list[Change] = [(config, {"variable_seq_lengths": len(set(shapes)) > 1})]
    if in_place_of_world is not None:
        groups = SimpleNamespace(WORLD=in_place_of_world)
        changes.append(with_distributed(p2p_communication, group=groups))
    return changes


def communicator_for(
    group: ProcessGroup, config: TransformerConfig, shapes: Sequence[tuple[int, int]]
) -> object:
    """`shapes` has each microbatch's [sequence, batch] as it passes between stages."""
    if config.mtp_standalone:  # such a stage sends several sequences in one tensor
        return P2PCommunicator(group, config)
    return _KnownShapes(group, config, shapes)


class _KnownShapes(P2PCommunicator):  # type: ignore[misc]
    """Receives microbatches of different lengths without asking the sender for their shapes.

    Megatron's `variable_seq_lengths` sends each shape first. That costs a round trip, and two
    interleaved stages deadlock in it when one sends a shape while the other sends a tensor.
    """

    def __init__(
        self, group: ProcessGroup, config: TransformerConfig, shapes: Sequence[tuple[int, int]]
    ) -> None:
        super().__init__(group, config)
        chunks = config.virtual_pipeline_model_parallel_size or 1
        order = get_schedule_table(len(shapes), chunks, config.microbatch_group_size_per_vp_stage)

        def arriving(at_the_end: bool) -> list[tuple[int, int]]:
            # Backward visits chunks in reverse, so either way the first one visited has no input.
            return [shapes[index] for index, chunk in order if chunk or not at_the_end]

        self._activations = iter(arriving(group.rank() == 0))
        self._gradients = iter(arriving(group.rank() == group.size() - 1))
        width_of = getattr(schedules, "_get_pipeline_hidden_size", None)  # several residual streams
        self._width = width_of(config) if width_of else config.hidden_size

    def _communicate(self, **options: Any) -> object:
        if options["tensor_shape"]:
            self._width = options["tensor_shape"][-1]
        if options["tensor_send_next"] is not None:
            # 0.16 swaps out an output's data while an overlapped send still reads it.
            options["tensor_send_next"] = options["tensor_send_next"].detach()
        return super()._communicate(**options)

    def _communicate_shapes(
        self, send_next: object, send_prev: object, recv_prev: bool, recv_next: bool
    ) -> tuple[object, object]:
        return (
            (*next(self._activations), self._width) if recv_prev else None,
            (*next(self._gradients), self._width) if recv_next else None,
        )
