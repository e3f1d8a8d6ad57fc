"""What keeps a model from computing a shared token once.

A layer that mixes tokens and knows nothing of trees would take each branch for a whole sample. So
only what is known to be right shares.
"""

import functools
import inspect
import logging
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor

from pgkit.collections import ProcessGroupCollection
from pgkit.models.layers.attention import TorchAttention, refused_by_torch_attention
from pgkit.models.layers.engine_fallback import is_engine_attention
from pgkit.protocols import Chunk
from pgkit.training.microbatch import Microbatch
from pgkit.training.model_inputs import holds_tensor, is_per_token, own_inputs
from pgkit.training.model_settings import experts_need_equal_sizes
from pgkit.upstream.megatron.language_models import CLASSES

_log = logging.getLogger("pgkit.training")
_KNOWN_PACKAGES = ("pgkit", "megatron", "torch", "transformer_engine", "apex", "builtins", "typing")
_POSITIONS = ("rope", "yarn", "learned_absolute", "none")
_MIXERS = ("self_attention", "cross_attention", "mixer")
_IN_FP8 = ("fp8_dot_product_attention", "fp8_multi_head_attention")
_logged = weakref.WeakKeyDictionary[Chunk, set[str]]()


def cannot_share(
    chunks: Sequence[Chunk], microbatches: Iterable[Microbatch], groups: ProcessGroupCollection
) -> bool:
    """For this rank's unwrapped chunks. It logs each reason once for a model."""
    reason = next(_reasons(chunks, microbatches, groups), None)
    if reason and reason not in (logged := _logged.setdefault(chunks[0], set())):
        logged.add(reason)
        _log.warning(
            "share_prefixes saves no time or memory here, because %s. Every sample is computed "
            "whole, so a microbatch may have more than max_tokens tokens.",
            reason,
        )
    return reason is not None


def _reasons(
    chunks: Sequence[Chunk], microbatches: Iterable[Microbatch], groups: ProcessGroupCollection
) -> Iterator[str]:
    yield from _of_settings(config := chunks[0].config)
    if experts_need_equal_sizes(config, groups):
        yield "the experts' dispatcher needs rows of one size on all replicas, unlike 'alltoall'"
    for chunk in chunks:
        yield from _of_chunk(chunk)
    for microbatch in microbatches:
        for key, value in own_inputs(microbatch, chunks[0]).items():
            if holds_tensor(value) and not is_per_token(key, value, microbatch.input_ids.shape):
                yield f"the model reads {key}, which has no entry for each token to compare"
            if isinstance(value, Tensor) and value.requires_grad:
                yield f"each copy of a token needs its own gradient of {key}"


def _of_settings(config: Any) -> Iterator[str]:
    if getattr(config, "num_moe_experts", None):
        if (factor := config.moe_expert_capacity_factor) is not None:
            yield f"moe_expert_capacity_factor={factor} may drop only some copies of a token"
        for kind in ("sinkhorn", "quantile_balancing"):
            if kind in config.moe_router_load_balancing_type:
                yield f"{kind} routes a token by all the others of its microbatch"
    if (graphs := getattr(config, "cuda_graph_impl", "none")) != "none":
        yield f"cuda_graph_impl={graphs!r} replays one shape of row"


def _of_chunk(chunk: Any) -> Iterator[str]:
    head = getattr(chunk, "output_layer", None)
    if not isinstance(chunk, CLASSES) or (chunk.post_process and head is None):
        yield f"{type(chunk).__name__} is no GPTModel or HybridModel with an output_layer"
        return
    if (positions := chunk.position_embedding_type) not in _POSITIONS:
        yield f"position_embedding_type={positions!r} cannot go on from a prefix"
    in_head = set(head.modules()) if isinstance(head, torch.nn.Module) else set()
    modules = {name: module for name, module in chunk.named_modules() if module not in in_head}
    unknown = {kind: _unknown_class(kind) for kind in set(map(type, modules.values()))}
    for name, module in modules.items():
        if kind := unknown[type(module)]:
            yield (
                f"{name or 'the model'} is a {kind.__name__}, which may mix tokens. If that class "
                "treats each token by itself, give it the attribute shares_prefixes = True"
            )
        if _has_another_forward(module):
            yield f"{name or 'the model'} has been given another forward, which may mix tokens"
        if name.rpartition(".")[2] in _MIXERS:
            yield from _of_mixer(name, module)


def head_needs_whole_samples(chunk: Chunk) -> bool:
    """Whether an unwrapped chunk's output layer runs code of the user's that may mix tokens."""
    head = getattr(chunk, "output_layer", None)
    modules = head.modules() if chunk.post_process and isinstance(head, torch.nn.Module) else ()
    return any(_unknown_class(type(each)) or _has_another_forward(each) for each in modules)


def is_trusted(hook: object) -> bool:
    """Whether a hook may be given a tree, and may change its values."""
    if getattr(hook, "shares_prefixes", False):
        return True
    return is_trusted(hook.func) if isinstance(hook, functools.partial) else _is_known(hook)


def name_of(hook: object) -> object:
    return getattr(hook, "__qualname__", hook)


def _has_another_forward(module: torch.nn.Module) -> bool:
    own = vars(module).get("forward")
    return own is not None and not getattr(own, "shares_prefixes", False)


def _is_known(code: object) -> bool:
    """Whether a class or a function is from pgkit or a library under it."""
    return str(getattr(code, "__module__", "")).partition(".")[0] in _KNOWN_PACKAGES


def _unknown_class(kind: type) -> type | None:
    """One of the user's that has methods of its own, among `kind` and its bases."""
    for base in kind.__mro__:
        methods = {name for name, value in vars(base).items() if inspect.isfunction(value)}
        if methods - {"__init__"} and not (_is_known(base) or vars(base).get("shares_prefixes")):
            return base
    return None


def _of_mixer(name: str, mixer: Any) -> Iterator[str]:
    if isinstance(mixer, IdentityOp) or getattr(mixer, "shares_prefixes", False):
        return
    if not isinstance(mixer, SelfAttention | MLASelfAttention):
        yield f"{name} is a {type(mixer).__name__}, which cannot go on from a prefix"
        return
    core, config = mixer.core_attention, mixer.config
    if is_engine_attention(core):
        for setting in (*refused_by_torch_attention(config), *_IN_FP8):
            if value := getattr(config, setting, None):
                yield f"{setting}={value!r} needs Transformer Engine's attention"
    elif not isinstance(core, TorchAttention):
        yield f"{name} has a {type(core).__name__}, which cannot go on from a prefix"
    if "causal" not in mixer.attn_mask_type.name:
        yield f"{name} is not causal, so a prefix depends on what follows it"
