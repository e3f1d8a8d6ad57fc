"""Real models on the two sides of a move."""

import contextlib

import attrs
import torch
import torch.distributed as dist

from pgkit import Layout, ProcessGroupCollection
from pgkit.collections.collective import gather
from pgkit.reshard import Resharder
from pgkit.training import get_model
from tests import models


@attrs.frozen
class Built:
    """`groups` is the side's `Layout`, and the rest `None`, on a rank that is not on it."""

    groups: ProcessGroupCollection | Layout
    model: list | None = None
    optimizer: object = None


@contextlib.contextmanager
def side(layout, *, seed, trainable=False, tied=False, vocab=models.VOCAB, **options):
    if dist.get_rank() not in layout.ranks:
        yield Built(layout)
        return
    with ProcessGroupCollection.create(layout) as groups:
        if trainable:
            yield Built(groups, *models.build(groups, seed=seed, tied=tied, vocab=vocab, **options))
        else:
            yield Built(groups, bare(groups, seed=seed, tied=tied, vocab=vocab, **options))


def bare(groups, *, seed, tied=False, vocab=models.VOCAB, positions="rope", **overrides):
    groups.rng.seed(seed)
    config = models.tiny_config(groups.layout, **overrides)
    provide = models.provider(config, tied=tied, vocab=vocab, positions=positions)
    return get_model(provide, wrap_with_ddp=False, groups=groups)


def resharder(source, target, **options):
    return Resharder(
        source.model, target.model, source=source.groups, target=target.groups, **options
    )


def weights(built):
    """A side's whole model, on every rank of the world."""
    own = None if built.model is None else models.full_weights(built.model, built.groups)
    everyone = gather(own, dist.group.WORLD).values()
    return next(whole for whole in everyone if whole is not None)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
