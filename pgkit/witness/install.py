"""Put a witness on a stock model, through hooks."""

import torch

from pgkit.arguments import as_count
from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collective import Collective
from pgkit.collections.resolve import collection_to_tell, resolve_collection
from pgkit.errors import ConfigError
from pgkit.models.record import record_of, require_on_device
from pgkit.protocols import Chunk, Model
from pgkit.upstream.megatron.decoder import add_around_decoder, require_decoder
from pgkit.upstream.megatron.wrappers import chunks_of, is_ddp, unwrap
from pgkit.witness.extension import WitnessExtension, check_schedule
from pgkit.witness.ledger import Ledger, max_stages
from pgkit.witness.probe import Probe
from pgkit.witness.recorder import Recorder
from pgkit.witness.witness import Witness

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
    Collective.of(groups).require_same_number(
        "install a witness",
        "The witness's capacity",
        lambda: _checked_capacity(chunks_of(model), capacity, resolve_collection(given, model)),
    )

    chunks = [unwrap(chunk) for chunk in chunks_of(model)]
    config, pp, capacity = chunks[0].config, groups.pp, as_count("capacity", capacity)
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
        add_around_decoder(chunk, witness_head=head, witness_tail=tail)
        WitnessExtension(recorder, head, tail).attach(chunk)
    chunks[0].add_module("witness", recorder)
    return Witness(recorder)


def _checked_capacity(chunks: list[Chunk], capacity: int, groups: ProcessGroupCollection) -> int:
    capacity = as_count("capacity", capacity, most=MAX_CAPACITY)
    require_on_device(chunks)
    for chunk in chunks:
        inner = unwrap(chunk)
        if is_ddp(chunk) or any(hasattr(p, "main_grad") for p in chunk.parameters()):
            raise ConfigError(
                "install_witness comes too late: DDP has wrapped the model and would ignore it. "
                "Call get_model(..., wrap_with_ddp=False), then install_witness, then wrap_model."
            )
        require_decoder(inner)
        if any(isinstance(each, WitnessExtension) for each in record_of(chunk).extensions):
            raise ConfigError("The model has a witness already. Use the one that was returned.")
        for name in {"witness", "witness_head", "witness_tail"} & set(dir(inner)):
            raise ConfigError(f"The model has a .{name} of its own, as a witness needs. Rename it.")
        check_schedule(inner.config)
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
    return capacity
