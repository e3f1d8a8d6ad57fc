"""Initial weights that depend on the seed and a weight's name, and not on the layout."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import torch

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collection import members_of, state_of
from pgkit.collections.collective import gather
from pgkit.rng.live import generator_of
from pgkit.rng.seeds import derive_seed
from pgkit.rng.streams import use
from pgkit.tensors.box import Box
from pgkit.tensors.model import shards_in
from pgkit.tensors.shard import Shard
from pgkit.upstream.megatron.language_models import (
    LanguageModel,
    is_hybrid,
    mixer_options,
    stock_class,
)

# Changing either of these changes the model that a seed gives.
_ROWS_PER_DRAW = 128
_INIT_METHOD_OF_KEY = (
    (r"embedding\.\w+_embeddings\.weight", "embedding_init_method"),
    (r".*\.(linear_proj|linear_fc2|out_proj)\.weight", "output_layer_init_method"),
    (r"(.*\.linear_\w+|.*\.eh_proj|output_layer)\.weight", "init_method"),
    (r".*\.(router\.weight|router\.bias|gate_weight|softmax_offset)", "init_method"),
    (r".*\.self_attention\.(in_proj|conv1d)\.weight\.\w+", "init_method"),
    (r".*\.mixer\.in_proj\.weight\.\w+", "init_method"),
)
_MAMBA_WEIGHT = re.compile(r".*\.mixer\.(conv1d\.weight|conv1d\.bias|dt_bias|A_log)(\.\w+)?")


def seed_of_weights(groups: ProcessGroupCollection) -> int:
    """The first member's seed. Streams that nobody has seeded follow `torch.manual_seed`."""
    state, own = state_of(groups).stream_state, groups.rng.initial_seed
    follows_torch = state.adopted is not None or not groups.rng.state_dict()["tracker"]
    if follows_torch:
        previous, own = use(None), generator_of(groups.device).initial_seed()
        use(previous)
    seed, *_ = gather(own, members_of(groups).group()).values()
    if follows_torch and seed != state.adopted:
        groups.rng.seed(seed)
        state.adopted = seed
    return state.seed if follows_torch else seed


def seed_generators(groups: ProcessGroupCollection, seed: int) -> None:
    """Put the live default generators in a state that no layout affects."""
    for generator in (torch.default_generator, generator_of(groups.device)):
        generator.manual_seed(derive_seed(seed, "provider"))


def redraw_weights(model: LanguageModel, groups: ProcessGroupCollection, seed: int) -> None:
    """Draw a new model's random weights again, with its config's own init methods."""
    if not model.config.perform_initialization:
        return
    # A subclass's override may need parts that it has yet to make.
    stock = stock_class(type(model))
    state = stock.sharded_state_dict(model, metadata={"dp_cp_group": groups.dp_cp})
    of_mamba = _mamba_methods(**mixer_options(model)) if is_hybrid(model) else {}
    for shard in shards_in(state):
        for pattern, method in _INIT_METHOD_OF_KEY:
            if re.fullmatch(pattern, shard.key) and not shard.tensor.is_meta:
                _redraw(shard, getattr(model.config, method), groups.device, seed)
                break
        if shard.key.endswith(".self_attention.A_log") and not shard.tensor.is_meta:
            _redraw(shard, lambda decays: decays.uniform_(1, 16).log_(), groups.device, seed)
        if of_mamba and (found := _MAMBA_WEIGHT.fullmatch(shard.key)) and not shard.tensor.is_meta:
            _redraw(shard, of_mamba[found[1]], groups.device, seed)


def _mamba_methods(**given: Any) -> dict[str, Callable[[torch.Tensor], object]]:
    """The distributions that Megatron's mixer draws from, given these arguments."""
    bound = given.get("d_conv", 4) ** -0.5
    of_weight = given.get("conv_init") or bound

    def steps(bias: torch.Tensor) -> None:
        bias.uniform_(math.log(given.get("dt_min", 1e-3)), math.log(given.get("dt_max", 0.1)))
        bias.exp_().clamp_(min=given.get("dt_init_floor", 1e-4)).expm1_().log_()  # undoes softplus

    return {
        "conv1d.weight": lambda weight: weight.uniform_(-of_weight, of_weight),
        "conv1d.bias": lambda bias: bias.uniform_(-bound, bound),
        "dt_bias": steps,
        "A_log": lambda decays: decays.uniform_(*given.get("A_init_range", (1, 16))).log_(),
    }


def _redraw(
    shard: Shard, init: Callable[[torch.Tensor], object], device: torch.device, seed: int
) -> None:
    layer_and_expert = shard.box.offset[: shard.stacked_axes]
    (rows, *columns), box, own = shard.unstacked()
    # Megatron's own methods treat every element alike, so a rank draws just the rows that it
    # holds. Any other may look at the shape, as Xavier's does, and gets the whole matrix.
    if isinstance(init, functools.partial) and init.func is torch.nn.init.normal_:
        rows = _ROWS_PER_DRAW
    drawn = torch.empty(rows, *columns, dtype=torch.float32, device=device)
    for start in range(box.offset[0] // rows * rows, box.offset[0] + box.shape[0], rows):
        block = Box((start, *(0 for _ in columns)), tuple(drawn.shape))
        if overlap := box.intersect(block):
            generator_of(device).manual_seed(derive_seed(seed, shard.key, *layer_and_expert, start))
            init(drawn)
            own[overlap.slices_in(box)] = drawn[overlap.slices_in(block)]
