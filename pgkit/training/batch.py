"""Members check their microbatches together, and agree on the size of a step."""

import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs
import torch

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collective import Collective
from pgkit.errors import ConfigError
from pgkit.families.built import own_layers_of
from pgkit.models.record import record_of
from pgkit.protocols import Chunk, Config
from pgkit.training.conventions import in_own_keys
from pgkit.training.microbatch import ALSO_READ, Microbatch, read_microbatch, with_host_copies
from pgkit.training.model_inputs import check_model_inputs
from pgkit.training.model_settings import experts_need_equal_sizes
from pgkit.training.options import StepOptions
from pgkit.training.placement import Placement, Split
from pgkit.training.sharing.obstacles import cannot_share
from pgkit.training.sharing.placing import shared_placement
from pgkit.training.sharing.whole import hooks_on_samples
from pgkit.upstream.megatron.stepping import token_alignment
from pgkit.upstream.megatron.wrappers import unwrap

# What each replica reports. Ranks give a fingerprint and its negative, so that the maxima over the
# replica tell whether they all had the same.
_FINGERPRINTS = {
    "shapes": "shapes or routed_experts",
    "inputs": "input_ids",
    "trees": "share_prefixes, or of different tokens or images to share",
    "targets": "labels, loss_mask, temperature or output_fn, or have different heads",
}
_COLUMNS = (
    *("count", "idle", "tokens", "loss_tokens", "loss_sequences", "sizes"),
    *("options", "-options", "shares", "cannot_share", "hooks"),
    *_FINGERPRINTS,
    *(f"-{name}" for name in _FINGERPRINTS),
)


@attrs.frozen(eq=False)
class ForwardPass:
    """One pass through the model. Without a microbatch it is a filler that counts for nothing.

    Attributes:
        predictions: For each layer of multi-token prediction, this rank's labels and weights.
        inputs: Further arguments of the model's `forward`.
        begin: Called before either direction.
        also_read: Gives what the model reads beside the microbatch, as [batch, sequence, ...].
        all_idle: Whether it is a filler on every replica.
    """

    microbatch: Microbatch | None
    placement: Placement
    predictions: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()
    inputs: Mapping[str, object] = attrs.Factory(dict)
    begin: Callable[[], object] = tuple
    also_read: Callable[[Microbatch], Sequence[torch.Tensor]] | None = None
    all_idle: bool = False

    def own(self, field: str) -> torch.Tensor:
        """This rank's [rows, slots] of one of the microbatch's tensors, on the host."""
        if self.microbatch is None:
            return torch.zeros_like(self.placement.index)
        return self.placement.pick(getattr(self.microbatch, field))

    def scored(self, field: str) -> torch.Tensor:
        """The same for the output layer's slots."""
        return attrs.evolve(self, placement=self.placement.outputs).own(field)

    @property
    def tokens(self) -> int:
        """Of the whole microbatch, without padding."""
        return 0 if self.microbatch is None else len(self.microbatch.kept)


@attrs.frozen
class Batch:
    """This rank's chunks and passes, and the whole step's tokens: all, and those in the loss.

    Attributes:
        has_empty: Whether any rank has a microbatch that is all padding.
        divisor: What the sum over all microbatches is divided by, to give the loss.
        hooks: The most pre-decoder hooks that need whole samples, on any chunk that shares.
    """

    chunks: list[Chunk]
    items: list[ForwardPass]
    tokens: float
    loss_tokens: float
    has_empty: bool
    options: StepOptions
    divisor: float
    hooks: int

    @property
    def shares(self) -> bool:
        """Whether any of this rank's passes computes a common prefix once."""
        return any(item.placement.sharing for item in self.items)


def _passes_of(
    microbatches: Iterable[Mapping[str, object]], chunk: Chunk, options: StepOptions, split: Split
) -> list[ForwardPass]:
    """Check and place this rank's microbatches. It does not communicate."""
    if isinstance(microbatches, Mapping):
        raise ConfigError("microbatches is a dict. Give a list of dicts.")
    own: list[ForwardPass] = []
    try:
        for given, on_host in with_host_copies(microbatches):
            microbatch = read_microbatch(on_host, chunk, options)
            also_read = given.pop(ALSO_READ) if ALSO_READ in given else None
            microbatch = attrs.evolve(microbatch, given=in_own_keys(given))
            for extension in record_of(chunk).extensions:
                extension.check_microbatch(chunk, on_host, microbatch.kept)
            placement = Placement.of(microbatch, split)
            check_model_inputs(microbatch, placement, chunk)
            own.append(ForwardPass(microbatch, placement, also_read=also_read))
    except Exception as error:
        cause = None if isinstance(error, ConfigError) else error
        raise ConfigError(f"Microbatch {len(own)} cannot be used: {error}") from cause
    return own


def _with_sharing(
    item: ForwardPass, chunk: Chunk, options: StepOptions, split: Split, device: torch.device
) -> ForwardPass:
    if (microbatch := item.microbatch) is None or not microbatch.may_share:
        return item
    read = item.also_read(microbatch) if item.also_read else ()
    placement = shared_placement(microbatch, item.placement, read, chunk, options, split, device)
    return attrs.evolve(item, placement=placement or item.placement)


def agree_on_batch(
    step: str,
    check: Callable[[], list[Chunk]],
    microbatches: Iterable[Mapping[str, object]],
    options: StepOptions,
    groups: ProcessGroupCollection,
) -> Batch:
    """One all-reduce. `check` gives this rank's chunks, or makes all raise."""
    chunks: list[Chunk] = []
    unshared: list[ForwardPass] = []
    items: list[ForwardPass] = []

    def read() -> dict[str, float]:
        nonlocal options
        options, chunks[:] = options.checked(), check()
        if (origin := record_of(chunks[0]).origin) and origin.has_head:
            options = options.for_a_head()
        inner = list(map(unwrap, chunks))
        split = _split(inner[0].config, groups)
        items[:] = unshared[:] = _passes_of(microbatches, inner[0], options, split)
        asking = [each for item in items if (each := item.microbatch) and each.may_share]
        if asking and cannot_share(inner, asking, groups):
            return {"cannot_share": 1}
        items[:] = [_with_sharing(each, inner[-1], options, split, groups.device) for each in items]
        shares = any(item.placement.sharing for item in items)
        return {"shares": shares, "hooks": max(map(hooks_on_samples, inner)) if shares else 0}

    def vote(prepare: Callable[[], dict[str, float]]) -> dict[str, list[float]]:
        """For each column, the maximum over the ranks of each replica in which some gave it."""

        def own_row() -> list[float]:
            row = prepare()
            shared = _fingerprint((options.shared, record_of(chunks[0]).pending is not None))
            row |= _row(items, unwrap(chunks[0]).config, groups, options, shared)
            return [row.get(name, -math.inf) for name in _COLUMNS]

        columns = zip(_COLUMNS, Collective.of(groups).maxima(step, own_row), strict=True)
        return {name: [value for value in column if value > -math.inf] for name, column in columns}

    replicas = vote(read)
    if replicas["cannot_share"] and any(replicas["shares"]):  # another stage's layers cannot
        items[:] = unshared
        replicas = vote(dict)
    config = unwrap(chunks[0]).config
    if max(replicas["options"]) != -max(replicas["-options"]):
        raise ConfigError(
            "Ranks passed different entropy, routing or reduction, or only some of them have "
            "dropped their pending gradients. Make the same calls on every rank."
        )
    for name, what in _FINGERPRINTS.items():
        if replicas[name] != [-least for least in replicas[f"-{name}"]]:
            raise ConfigError(
                f"Ranks of one data-parallel replica passed microbatches of different {what}. "
                "Choose them by groups.dp.rank(), and pass the same on its TP, CP and PP ranks."
            )
    if len(set(replicas["sizes"]) - {0}) > 1:
        raise ConfigError(
            "Data-parallel ranks that share experts passed microbatches of different sizes, which "
            f"moe_token_dispatcher_type={config.moe_token_dispatcher_type!r} cannot take here. "
            "Use 'alltoall', without moe_pad_expert_input_to_capacity."
        )
    most = int(max(replicas["count"]))
    filler = ForwardPass(
        None, Placement.empty(items[0].placement if items else None, _split(config, groups))
    )
    items += [filler] * (most - len(items))
    items += [attrs.evolve(filler, all_idle=True)] * (_schedulable(most, config) - most)
    tokens, loss_tokens = (sum(replicas[name], 0.0) for name in ("tokens", "loss_tokens"))
    counted = {"token_mean": loss_tokens, "sequence_mean": sum(replicas["loss_sequences"])}
    divisor = counted.get(options.reduction) or 1
    has_empty, hooks = any(replicas["idle"]), int(max(replicas["hooks"], default=0))
    return Batch(chunks, items, tokens, loss_tokens, has_empty, options, divisor, hooks)


def _split(config: Config, groups: ProcessGroupCollection) -> Split:
    sp_size = groups.tp.size() if config.sequence_parallel else 1
    by_length = own_layers_of(config).own_rotary
    sizes = groups.cp.size(), groups.cp.rank(), sp_size, token_alignment(config)
    return Split(*sizes, always_packed=by_length, sp_rank=groups.tp.rank() % sp_size)


def _row(
    items: list[ForwardPass],
    config: Config,
    groups: ProcessGroupCollection,
    options: StepOptions,
    shared: int,
) -> dict[str, float]:
    own, placements = (
        [item.microbatch for item in items if item.microbatch],
        [item.placement for item in items],
    )
    sizes = [placement.index.numel() for placement in placements]
    sizes = sizes[:1] if len(set(sizes)) == 1 else sizes
    row: dict[str, float] = {
        "count": len(own),
        "idle": any(len(m.kept) == 0 for m in own),
        "tokens": sum(len(m.kept) for m in own),
        "sizes": _fingerprint(sizes) if experts_need_equal_sizes(config, groups) else 0,
        "shapes": _fingerprint(
            [(m.input_ids.shape, m.lengths) for m in own], (m.routed_experts for m in own)
        ),
        "trees": _fingerprint(
            [each.sharing and each.sharing.tree.branches for each in placements],
            (each.sharing.computed for each in placements if each.sharing),
        ),
        "options": shared,
        "-options": -shared,
    }
    # Only the first stage reads the tokens, and only the last the labels.
    if groups.pp.rank() == 0:
        row["inputs"] = _fingerprint(None, (m.input_ids.flatten()[m.kept] for m in own))
    if groups.pp.rank() == groups.pp.size() - 1:
        targets = (tensor for m in own for tensor in (m.labels, m.weights, m.temperature))
        heads = [each.outputs.copies is None for each in placements]
        row["targets"] = _fingerprint((options.output_fn is None, heads), targets)
        row["loss_tokens"] = sum(float(m.weights.sum(dtype=torch.float64)) for m in own)
        row["loss_sequences"] = sum(len(m.sequence[m.weights > 0].unique()) for m in own)
    return row | {f"-{name}": -row[name] for name in _FINGERPRINTS if name in row}


def _fingerprint(value: object, tensors: Iterable[torch.Tensor | None] = ()) -> int:
    checksum = zlib.crc32(repr(value).encode())
    for tensor in tensors:
        checksum = zlib.crc32(b"-" if tensor is None else tensor.numpy().tobytes(), checksum)
    return checksum + 1


def _schedulable(count: int, config: Config) -> int:
    """The interleaved schedule runs whole rounds of microbatches, then none or at least PP more."""
    if count and config.virtual_pipeline_model_parallel_size:
        round_size = config.microbatch_group_size_per_vp_stage
        while count < round_size or 0 < count % round_size < config.pipeline_model_parallel_size:
            count += 1
    return count
