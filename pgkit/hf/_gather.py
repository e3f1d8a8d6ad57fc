"""Put a sharded model's weights together under their Hugging Face names."""

import fnmatch
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

from pgkit._core.arguments import as_count
from pgkit._core.collective import gather
from pgkit._core.compat.megatron.wrappers import chunks_of, unwrap
from pgkit._core.configs import as_dtype
from pgkit._core.families.fields import config_dict, read_architecture
from pgkit._core.families.weights import Weight, weights_of
from pgkit._core.groups.resolve import collection_to_tell, resolve_collection
from pgkit._core.model import is_offloaded, record_of, require_on_device, sync_params
from pgkit._core.protocols import Chunk, Config, Model
from pgkit._core.shards.box import Box
from pgkit._core.shards.model import weight_shards
from pgkit._errors import ConfigError, listed
from pgkit.collections import ProcessGroupCollection
from pgkit.hf._built import require_same_weights
from pgkit.hf._errors import collective_of
from pgkit.hf._pieces import cut
from pgkit.hf._plan import NamedBox, batches, senders

BUCKET_BYTES = 256 * 2**20
STEP = "export a model"


def iter_weights(
    model: Model,
    *,
    groups: ProcessGroupCollection | None = None,
    dtype: torch.dtype | str | None = None,
    bucket_bytes: int = BUCKET_BYTES,
    hf_config: object = None,
    ignore: str | Iterable[str] = (),
) -> Iterator[tuple[str, Tensor]]:
    """Each weight, whole, under its Hugging Face name. All members call it and iterate to the end.

    This is the form that vLLM's and SGLang's `load_weights` take. Every rank gets every tensor, as
    a copy on its own device. The weights are those of the latest optimizer step. Experts come one
    by one, the vocabulary has no padding, and a tied model has no `lm_head.weight`.

    Args:
        model: From `from_pretrained`, or built on a config from `convert_config`.
        groups: The model's collection.
        dtype: What to cast to. The default is the model's own.
        bucket_bytes: How much is gathered at a time; a larger tensor goes alone. The extra memory
            is two buckets, and whatever the caller keeps.
        hf_config: The Hugging Face config, for a model that was built in another way.
        ignore: Patterns of Megatron keys to leave out, such as `"value_head.*"`.

    Raises:
        ConfigError: On every member, if the model is offloaded or does not match its config.
    """
    export = Export.of(
        "iterate over weights", model, groups, dtype, hf_config, ignore, bucket_bytes=bucket_bytes
    )

    def weights() -> Iterator[tuple[str, Tensor]]:
        most = export.limits["bucket_bytes"] // export.dtype.itemsize
        for bucket in batches(export.weights, most):
            collective_of(export.groups).begin(
                "gather weights", lambda: export.require_memory(model)
            )
            yield from export.gather(bucket, most)

    return weights()


@attrs.define(eq=False)
class Export:
    """A model that is ready to be gathered. Each replica gathers within itself.

    Attributes:
        limits: The caller's sizes, in bytes.
        own: This rank's parts, as views of the model.
        senders: For each weight and box, the sender's rank in the weight's group.
        ignored: The caller's patterns.
    """

    groups: ProcessGroupCollection
    hf_config: dict[str, object]
    weights: list[Weight]
    dtype: torch.dtype
    limits: dict[str, int]
    own: dict[NamedBox, Tensor]
    senders: dict[str, dict[Box, int]] = attrs.Factory(dict)
    ignored: list[str] = attrs.Factory(list)

    @classmethod
    def of(
        cls,
        call: str,
        model: Model,
        given: ProcessGroupCollection | None,
        dtype: object,
        hf_config: object,
        ignore: str | Iterable[str],
        **sizes: object,
    ) -> "Export":
        """All members make it, as the first step of `call`."""
        groups = collection_to_tell(given, model)
        collective = collective_of(groups)
        collective.begin(call, lambda: resolve_collection(given, model) and None)

        def prepare() -> "Export":
            require_on_device(model)
            chunk = unwrap(chunks_of(model)[0])
            described, cast = _described(chunk, hf_config), _cast(chunk.config, dtype)
            limits = {name: as_count(name, size) for name, size in sizes.items()}
            return cls(
                groups, described, weights_of(read_architecture(described)), cast, limits, {}
            )

        export = collective.run(STEP, prepare)
        asked = {"the model's config": export.hf_config, "dtype": export.dtype}
        collective.agree_on(STEP, asked | export.limits)
        collective.run(STEP, lambda: export.find_own(model, ignore))
        for role, weights in _by_role(export.weights).items():
            names = {weight.name for weight in weights}
            held = gather([part for part in export.own if part[0] in names], getattr(groups, role))
            choose = functools.partial(senders, weights, list(held.values()))
            export.senders |= collective.run(STEP, choose)
        collective.run(STEP, lambda: require_same_weights(model, export.hf_config))
        with groups.activate():
            sync_params(model)
        return export

    def ignores(self, key: str) -> bool:
        return any(fnmatch.fnmatchcase(key, pattern) for pattern in self.ignored)

    def require_memory(self, model: Model) -> None:
        """The caller runs between buckets, and an offload frees the memory behind `own`."""
        freed = (not part.untyped_storage().nbytes() for part in self.own.values())
        if is_offloaded(model) and any(freed):
            require_on_device(model)

    def gather(
        self, weights: Sequence[Weight], most: int, *, to: int | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """`most` elements at a time. Given `to`, only that rank's replica takes part."""
        for bucket in batches(weights, most):
            whole: dict[str, Tensor] = {}
            for role, members in _by_role(bucket).items():
                group = getattr(self.groups, role)
                if to is None or to in dist.get_process_group_ranks(group):
                    whole |= self._gather(members, group)
            yield from ((w.name, whole.pop(w.name)) for w in bucket if w.name in whole)

    def _gather(self, weights: list[Weight], group: dist.ProcessGroup) -> dict[str, Tensor]:
        def empty(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=self.dtype, device=self.groups.device)

        whole = {weight.name: empty(*weight.shape) for weight in weights}
        by_sender: dict[int, list[NamedBox]] = {}
        for name in whole:
            for box, sender in self.senders[name].items():
                by_sender.setdefault(sender, []).append((name, box))
        arriving = []
        for sender, parts in sorted(by_sender.items()):
            sizes = [box.numel for _, box in parts]
            flat = empty(sum(sizes))
            slots = dict(zip(parts, flat.split(sizes), strict=True))
            if sender == group.rank():
                for (name, box), slot in slots.items():
                    slot.view(box.shape).copy_(self.own[name, box])
            arriving.append(
                (dist.broadcast(flat, group=group, group_src=sender, async_op=True), slots)
            )
        for work, slots in arriving:
            work.wait()
            for (name, box), slot in slots.items():
                whole[name][box.slices_in(Box.whole(whole[name].shape))] = slot.view(box.shape)
        return whole

    def find_own(self, model: Model, ignore: str | Iterable[str]) -> None:
        pieces, others = cut(weight_shards(model, self.groups), self.weights)
        self.ignored = _patterns(ignore)
        unknown = {
            shard.key
            for shard in others
            if not self.ignores(shard.key)
            and not (shard.key.endswith(".bias") and not shard.tensor.any())  # as good as none
        }
        if unknown:
            raise ConfigError(
                f"The Hugging Face model has no place for {listed(sorted(unknown), 4)}. "
                f"To export without it, pass a pattern, as in ignore=[{min(unknown)!r}]."
            )
        self.own = {(piece.weight.name, piece.box): piece.tensor for piece in pieces}


def _by_role(weights: Iterable[Weight]) -> dict[str, list[Weight]]:
    """The weights by the group that holds one whole copy of them."""
    roles: dict[str, list[Weight]] = {}
    for weight in weights:
        roles.setdefault("mp" if weight.address.expert is None else "tp_ep_pp", []).append(weight)
    return roles


def _patterns(ignore: Any) -> list[str]:
    several = isinstance(ignore, Iterable) and not isinstance(ignore, str)
    patterns: list[Any] = list(ignore) if several else [ignore]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ConfigError(f"ignore={ignore!r} is not valid. Give patterns, such as 'value_head.*'.")
    return patterns


def _described(chunk: Chunk, hf_config: object) -> dict[str, object]:
    if hf_config is not None:
        return config_dict(hf_config)
    if (origin := record_of(chunk).origin) is None:
        raise ConfigError(
            "The model's config did not come from convert_config, so its Hugging Face config is "
            "not known. Pass it as hf_config=."
        )
    return config_dict(origin.config)


def _cast(config: Config, dtype: object) -> torch.dtype:
    cast: torch.dtype = config.params_dtype if dtype in (None, "auto") else as_dtype("dtype", dtype)
    if not cast.is_floating_point or cast.itemsize < 2:
        raise ConfigError(f"dtype={dtype!r} cannot hold weights. Give 'bf16', 'fp16' or 'fp32'.")
    return cast
