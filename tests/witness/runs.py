"""A tiny witnessed model, and batches with ids."""

import attrs
import torch

from pgkit.training import get_model, get_optimizer, train_step, wrap_model
from pgkit.witness import install_witness
from tests import models

SHAPES = ((2, 16),) * 4
WHOLE_OPTIMIZER = {"use_distributed_optimizer": False}
FP16 = {"fp16": True, "params_dtype": torch.float16, "pipeline_dtype": torch.float16}


@attrs.frozen
class Run:
    groups: object
    model: list
    optimizer: object
    witness: object

    def batch(self, step, shapes=SHAPES):
        """New ids, one a row, and a global batch that carries them."""
        ids = self.witness.allocate(sum(rows for rows, _ in shapes), optimizer=self.optimizer)
        return ids, with_ids(models.global_batch(step, shapes), ids)

    def step(self, batch, **options):
        own = models.own_share(batch, self.groups)
        return train_step(self.model, self.optimizer, own, **options)


def unwrapped(groups, *, tied=False, **overrides):
    groups.rng.seed(7)
    provide = models.provider(models.tiny_config(groups.layout, **overrides), tied=tied)
    return get_model(provide, wrap_with_ddp=False, groups=groups)


def start(groups, *, capacity=40, ddp=None, optimizer=None, prepare=None, **overrides):
    """Without a capacity there is no witness. `prepare(chunk)` runs before it is installed."""
    chunks = unwrapped(groups, **overrides)
    for chunk in chunks if prepare else []:
        prepare(chunk)
    witness = install_witness(chunks, capacity) if capacity else None
    model = wrap_model(chunks, ddp_config=ddp)
    return Run(groups, model, get_optimizer(model, {"lr": 1e-3} | (optimizer or {})), witness)


def with_ids(batch, ids):
    rows = torch.tensor(ids).split([len(microbatch["input_ids"]) for microbatch in batch])
    return [
        microbatch | {"witness_ids": own[:, None].expand_as(microbatch["input_ids"])}
        for microbatch, own in zip(batch, rows, strict=True)
    ]


def findings(audit):
    """`by_stage` without the places that found nothing."""
    return {place: at for place, at in audit.by_stage.items() if at.missing or at.unexpected}
