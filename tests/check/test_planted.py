"""Each planted fault is found where it was planted, with its likely cause."""

import math

import pytest
import torch
import torch.distributed as dist
from megatron.core import mpu, tensor_parallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from pgkit import Layout
from tests.check.programs import LENGTH, OwnLayer, Program
from tests.check.warm import check_main

pytestmark = pytest.mark.slow
TP, DP_AND_TP = Layout(tp=2), Layout(4, tp=2)


class Mixer(torch.nn.Module):
    """Holds one step of a layer, so that the verdict can name it."""

    def __init__(self, function):
        super().__init__()
        self.forward = function


class WrongGroup(OwnLayer):
    def __init__(self, *args):
        super().__init__(*args)
        self.join = Mixer(self.joined)

    def joined(self, inner):
        part = inner @ self.down.weight.T
        wrong = mpu.get_context_parallel_group()
        return tensor_parallel.reduce_from_tensor_model_parallel_region(part, wrong)

    def branch(self, hidden):
        return self.join(self.up(self.norm(hidden))[0].tanh()) + self.down.bias


class NoSumInBackward(OwnLayer):
    def __init__(self, *args):
        super().__init__(*args)
        self.up.disable_grad_reduce, self.up.allreduce_dgrad = True, False


class SummedTwice(OwnLayer):
    def __init__(self, *args):
        super().__init__(*args)
        self.join = Mixer(tensor_parallel.reduce_from_tensor_model_parallel_region)

    def branch(self, hidden):
        return self.join(super().branch(hidden).clone())


class ScaledByOwnWidth(OwnLayer):
    def __init__(self, *args):
        super().__init__(*args)
        self.scale = Mixer(lambda inner: inner / math.sqrt(inner.size(-1)))

    def branch(self, hidden):
        return self.down(self.scale(self.up(self.norm(hidden))[0]))[0]


class GatheredBackwards(OwnLayer):
    def __init__(self, *args):
        super().__init__(*args)
        self.gather = Mixer(self.gathered)

    def gathered(self, inner):
        whole = tensor_parallel.gather_from_tensor_model_parallel_region(inner)
        return torch.cat(whole.chunk(self.tp_group.size(), -1)[::-1], -1)

    def branch(self, hidden):
        whole = self.gather(self.up(self.norm(hidden))[0].tanh())
        return self.down(tensor_parallel.scatter_to_tensor_model_parallel_region(whole))[0]


class UnmarkedUnderSequenceParallelism(OwnLayer):
    def __init__(self, *args):
        super().__init__(*args)
        self.norm.weight.sequence_parallel = self.layer_number != 2


class DrawnOnEachRank(OwnLayer):
    def __init__(self, *args):
        super().__init__(*args)
        with tensor_parallel.get_cuda_rng_tracker().fork():
            torch.nn.init.normal_(self.norm.bias)


class DecaysOnOneRank(Program):
    def edit(self, model, groups):
        def decay(optimizer, *_):
            if groups.tp.rank():
                model.layers[0].norm.weight.data.mul_(0.99)

        register_optimizer_step_post_hook(decay)


class NotReducedOverDP(Program):
    def finalize(self, chunks, *args, **kwargs):
        gradient = chunks[0].module.layers[1].norm.bias.main_grad
        own = gradient.clone()
        super().finalize(chunks, *args, **kwargs)
        gradient.copy_(own)


class CopyMarkedAsSplit(Program):
    def edit(self, model, groups):
        model.layers[1].norm.weight.tensor_model_parallel = True


class ShardMarkedAsCopy(Program):
    def edit(self, model, groups):
        model.layers[0].up.weight.tensor_model_parallel = False


class TiedButNotSummed(Program):
    def finalize(self, chunks, *args, **kwargs):
        for chunk in chunks:
            chunk.finish_grad_sync()


class CutIntoRuns(Program):
    def positions(self, cp):
        return torch.arange(LENGTH).chunk(cp.size())[cp.rank()]


class NotReducedOverCP(Program):
    def finalize(self, chunks, *args, **kwargs):
        for chunk in chunks:
            for parameter in chunk.parameters():
                dist.all_reduce(parameter.main_grad, group=mpu.get_data_parallel_group())
                parameter.main_grad /= mpu.get_data_parallel_world_size(with_context_parallel=True)


class ExpertsAveragedOverTheirOwnReplicas(Program):
    def finalize(self, chunks, *args, **kwargs):
        for buffer in chunks[0].expert_parallel_buffers:
            for bucket in buffer.buckets:
                bucket.gradient_scaling_factor = 1 / mpu.get_expert_data_parallel_world_size()
        super().finalize(chunks, *args, **kwargs)


class OffsetIgnoresTheChunk(Program):
    def edit(self, model, groups):
        for index, layer in enumerate(model.layers):
            layer.depth = groups.pp.rank() * len(model.layers) + index + 1


def own(layer, **settings):
    return Program(TP, model="own", layer=layer, **settings)


PART = "each {} rank's own part; their sum is right"
# The program, then what differs first, its name, and words of the verdict.
FAULTS = {
    "wrong group": (own(WrongGroup), "output", "layers.0.join", PART.format("TP"), "another group"),
    "no sum in backward": (
        own(NoSumInBackward), "output gradient", "layers.1.norm", "reduction over TP is missing",
    ),
    "doubled reduction": (
        own(SummedTwice), "output", "layers.0.join", "is 2 times", "over TP once too often",
    ),
    "wrong scale": (own(ScaledByOwnWidth), "output", "layers.0.scale", "is 1.414 times"),
    "wrong shard order": (own(GatheredBackwards), "output", "layers.0.gather", "wrong order"),
    "unmarked norm": (
        own(UnmarkedUnderSequenceParallelism, sequence_parallel=True),
        "gradient", "layers.1.norm.weight", PART.format("TP"), "nothing sums its gradient over TP",
    ),
    "other values over TP": (
        own(DrawnOnEachRank), "copies", "layers.0.norm.bias", "over TP from the start", "own seed",
    ),
    "drift over TP": (
        DecaysOnOneRank(TP, model="own"), "copies", "layers.0.norm.weight", "drift apart over TP",
    ),
    "drift over DP": (
        NotReducedOverDP(DP_AND_TP, model="own"),
        "copies", "layers.1.norm.bias", "drift apart over DP", "not reduced over DP",
    ),
    "a copy marked as split": (
        CopyMarkedAsSplit(TP, model="own"), "norm", "layers.1.norm.weight", "2 times", "as split",
    ),
    "a shard marked as a copy": (
        ShardMarkedAsCopy(TP, model="own"), "norm", "layers.0.up.weight", "50%", "not marked",
    ),
    "tied embeddings": (
        TiedButNotSummed(Layout(pp=2), tied=True),
        "gradient", "embedding.word_embeddings.weight", PART.format("PP"), "tied weight",
    ),
    "CP in runs": (
        CutIntoRuns(Layout(cp=2), engine=True),
        "output", "decoder.layers.0.self_attention.core_attention", "a piece from each end",
    ),
    "not reduced over CP": (
        NotReducedOverCP(Layout(cp=2), model="own"),
        "gradient", "head.", PART.format("CP"), "not over DP and CP",
    ),
    "experts' scale": (
        ExpertsAveragedOverTheirOwnReplicas(Layout(ep=2), experts="alltoall"),
        "gradient", "decoder.layers.1.mlp.experts.", "is 2 times", "over EP once too often",
    ),
    "layer offset": (
        OffsetIgnoresTheChunk(Layout(pp=2, vpp=2), model="own"), "output", "layers.2",
    ),
}  # fmt: skip


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(fault):
    program, kind, name, *words = FAULTS[fault]
    verdict = check_main(program, program.layout.world_size)
    assert verdict.outcome == "differs", str(verdict)
    found = verdict.difference
    assert (found.kind, found.name[: len(name)] if name.endswith(".") else found.name) == (
        kind,
        name,
    )
    assert [each for each in words if each not in str(verdict)] == [], str(verdict)
    assert bool(verdict.corrections) == isinstance(program, ShardMarkedAsCopy)
