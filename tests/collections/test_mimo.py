"""Megatron's `MimoModel` on a `ModuleGroups`, held to the same model on one rank."""

import re

import pytest
import torch
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.spec_utils import ModuleSpec

from pgkit import Layout, ModuleGroups, ProcessGroupCollection
from pgkit.training import gpt_layer_spec
from pgkit.upstream.megatron.versions import MEGATRON
from tests.models import VOCAB, tiny_config

pytestmark = [pytest.mark.newest, pytest.mark.patches]

IMAGE, MICROBATCHES, SAMPLES, LENGTH, PATCHES, PIXELS = VOCAB - 1, 2, 4, 8, 2, 6


def mimo_model(layout, language, grids):
    from megatron.core.models.mimo import MimoModel, MimoModelConfig
    from megatron.core.models.mimo.submodules.vision import VisionModalitySubmodules

    config = tiny_config(
        layout,
        num_layers=2,
        gated_linear_unit=False,
        sequence_parallel=False,
        variable_seq_lengths=True,
        calculate_per_token_loss=True,
        moe_token_dispatcher_type="alltoall",
    )
    stage = language.pp.rank() if language else 0
    gpt = {
        "config": config,
        "transformer_layer_spec": language and gpt_layer_spec(config),
        "vocab_size": VOCAB,
        "max_sequence_length": LENGTH,
        "position_embedding_type": "rope",
        "pre_process": stage == 0,
        "post_process": stage == layout.pp - 1,
        "pg_collection": language,
    }
    tower = ModuleSpec(torch.nn.Linear, {"in_features": PIXELS, "out_features": config.hidden_size})
    vision = ModuleSpec(VisionModalitySubmodules, submodules={"encoders": {"tower": tower}})
    return MimoModel(
        MimoModelConfig(
            language_model_spec=ModuleSpec(GPTModel, gpt),
            modality_submodules_spec={"vision": vision},
            special_token_ids={"vision": IMAGE},
            module_to_grid_map=grids,
        )
    )


def inputs(microbatch, vision, language):
    """Each module's replica takes its own share of the same samples."""

    def share(tensor, groups):
        return tensor.chunk(groups.dp.size())[groups.dp.rank()]

    draw = torch.Generator().manual_seed(microbatch)
    tokens, labels = torch.randint(IMAGE, (2, SAMPLES, LENGTH), generator=draw)
    tokens[:, 1 : 1 + PATCHES] = IMAGE
    pixels = torch.randn(SAMPLES, PATCHES, PIXELS, generator=draw)
    return {
        "input_ids": share(tokens, language or vision),
        "labels": share(labels, language or vision),
        "modality_inputs": vision and {"vision": {"tower": {"input": share(pixels, vision)}}},
    }


def summed_loss(model, vision, language):
    total = 0
    for microbatch in range(MICROBATCHES):
        loss = model(**inputs(microbatch, vision, language))[0].sum()
        loss.backward()
        total += loss.detach()
    return total


def summed_loss_in_a_pipeline(model, groups):
    from megatron.core.pipeline_parallel import multimodule_communicator, schedules

    def forward_step(microbatches, model):
        output, _ = model(**inputs(next(microbatches), groups["vision"], groups["language"]))
        return output, lambda losses: (losses.sum(), torch.tensor(1), losses.sum().detach())

    communicator = multimodule_communicator.MultiModulePipelineCommunicator(
        groups.to_hyper_comm_grids(),
        {"vision": ["language"], "language": []},
        model.config,
        module_output_ndim={"vision": 2},
    )
    losses = schedules.forward_backward_pipelining_without_interleaving(
        forward_step_func=forward_step,
        data_iterator=iter(range(MICROBATCHES)),
        model=[model],
        num_microbatches=MICROBATCHES,
        seq_length=LENGTH,
        micro_batch_size=SAMPLES,
        p2p_communicator=communicator,
        pg_collection=groups.to_megatron(),
    )
    return sum(losses) if losses else None


def check_against_one_rank(layouts, *, apart):
    with ProcessGroupCollection.create(Layout(ranks=[dist.get_rank()])) as alone, alone.activate():
        alone.rng.seed(1)
        torch.manual_seed(1)
        whole = mimo_model(Layout(), alone, None)
        expected = summed_loss(whole, alone, alone)

    with ModuleGroups.create(layouts, timeout=60) as groups:
        vision, language = groups["vision"], groups["language"]

        def own_part(name, parameter, read):
            if language and language.pp.rank():  # each of two stages has one layer
                name = re.sub(r"layers\.0", "layers.1", name)
            tensor = read(whole.get_parameter(name))
            if tensor.shape == parameter.shape:
                return tensor
            return tensor.chunk(language.tp.size(), parameter.partition_dim)[language.tp.rank()]

        with (own := language or vision).activate():
            own.rng.seed(1)
            model = mimo_model(layouts["language"], language, groups.to_hyper_comm_grids())
            for name, parameter in model.named_parameters():
                parameter.data.copy_(own_part(name, parameter, lambda p: p.data))
            if apart:
                loss = summed_loss_in_a_pipeline(model, groups)
            else:
                loss = summed_loss(model, vision, language)

        if language and language.pp.rank() == language.pp.size() - 1:
            dist.all_reduce(loss, group=language.dp)
            torch.testing.assert_close(loss, expected, rtol=1e-6, atol=0)
        held = {name.split(".")[0] for name, _ in model.named_parameters()}
        assert len(held) == (1 if apart else 2)
        for name, parameter in model.named_parameters():
            dist.all_reduce(parameter.grad, group=(language if "language" in name else vision).dp)
            gradient = own_part(name, parameter, lambda p: p.grad)
            assert gradient.abs().max() > 0, name
            torch.testing.assert_close(parameter.grad, gradient, rtol=1e-4, atol=1e-4, msg=name)


@pytest.mark.skipif(MEGATRON < (0, 18), reason="MimoModel has no bridge within the same ranks")
@pytest.mark.ranks(4)
def test_modules_on_the_same_ranks():
    check_against_one_rank({"vision": Layout(4), "language": Layout(4, tp=2)}, apart=False)


@pytest.mark.skipif(MEGATRON < (0, 17), reason="MimoModel takes no grids")
@pytest.mark.ranks(4)
def test_modules_on_separate_ranks():
    for layouts in (
        {"vision": Layout(2), "language": Layout(tp=2, ranks=[2, 3])},
        {"vision": Layout(ranks=[2, 3]), "language": Layout(pp=2)},
    ):
        check_against_one_rank(layouts, apart=True)
