"""`gpt_layer_spec` outside a provider."""

import pytest
from megatron.core.models.gpt import GPTModel

from pgkit import Layout, MissingGroupError, ProcessGroupCollection
from pgkit.training import get_model, get_optimizer, gpt_layer_spec
from tests.models import MOE, VOCAB, build, tiny_config, train

create = ProcessGroupCollection.create
EXPERTS_LAST = MOE | {"num_layers": 2, "moe_layer_freq": [0, 1]}


def trains_as_inside_a_provider(spec, config, groups):
    how = {"position_embedding_type": "rope"}
    groups.rng.seed(7)
    model = get_model(
        lambda **stage: GPTModel(config, spec, VOCAB, 64, **how, **stage), groups=groups
    )
    got = train(model, get_optimizer(model, {"lr": 1e-3}), groups, [0])
    return got == train(*build(groups, **EXPERTS_LAST), groups, [0])


@pytest.mark.ranks(2)
def test_it_needs_no_collection_unless_the_stage_is_in_doubt():
    split, staged = (tiny_config(each, **EXPERTS_LAST) for each in (Layout(tp=2), Layout(pp=2)))
    early = gpt_layer_spec(split)
    with pytest.raises(MissingGroupError, match=r"0 open.*groups="):
        gpt_layer_spec(staged)
    with create(Layout(tp=2)) as by_tensor, create(Layout(pp=2)) as by_stage:
        assert trains_as_inside_a_provider(early, split, by_tensor)
        assert trains_as_inside_a_provider(gpt_layer_spec(staged), staged, by_stage)
        with create(Layout(ranks=[1, 0], pp=2)), pytest.raises(MissingGroupError, match="2 open"):
            gpt_layer_spec(staged)
