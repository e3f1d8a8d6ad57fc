"""Checkpoints cross between the two names of an MoE layer's norm.

Without its key map, Megatron's torch layer names that norm as its Transformer Engine layer does.
"""

import argparse

import pytest
import torch
from megatron.core import dist_checkpointing

from pgkit import Layout, ProcessGroupCollection
from pgkit.checkpoint import (
    CheckpointError,
    build_sharded_state_dict_metadata,
    load_checkpoint,
    save_checkpoint,
)
from pgkit.tensors.aliases import canonical_keys, match_keys
from pgkit.upstream.megatron.wrappers import unwrap
from tests.checkpoint.helpers import assert_identical, full_state, step
from tests.models import BF16, MOE, build, full_weights

pytestmark = pytest.mark.newest
UNFUSED, FUSED = "layers.pre_mlp_layernorm.weight", "layers.mlp.linear_fc1.layer_norm_weight"


def build_named(groups, unfused, **options):
    model, optimizer = build(groups, **MOE, **options)
    for layer in unwrap(model[0]).decoder.layers:
        if unfused and hasattr(layer.mlp, "experts"):
            layer.submodules_config.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)
    return model, optimizer


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("unfused", "options"), [(True, BF16), (False, {"moe_layer_freq": [0, 1]})]
)
def test_weights_and_optimizer_state_cross(tmp_path, unfused, options):
    with ProcessGroupCollection.create(Layout(1)) as groups:
        model, optimizer = build_named(groups, unfused, **options)
        step(model, optimizer, groups, 0)
        folder = save_checkpoint(tmp_path, 1, model, optimizer).path
        other, its_optimizer = build_named(groups, not unfused, seed=8, **options)
        load_checkpoint(tmp_path, other, its_optimizer)
        saved = full_state(model, optimizer, groups)
        assert_identical(full_state(other, its_optimizer, groups), saved)

        same, _ = build_named(groups, unfused, seed=9, **options)
        with groups.activate():  # Megatron knows no alias, so the model's own names are stored
            state = unwrap(same[0]).sharded_state_dict(metadata=build_sharded_state_dict_metadata())
            assert any("pre_mlp" in value.key for value in state.values()) == unfused
            loaded = dist_checkpointing.load({"model": state}, str(folder))
            unwrap(same[0]).load_state_dict(loaded["model"])
        assert_identical(full_weights(same, groups), saved["weights"])


def test_a_layer_with_both_norms_keeps_them_apart():
    both = {UNFUSED: UNFUSED, FUSED: FUSED}
    assert canonical_keys(both) == match_keys(both, both) == both
    assert match_keys(both, [FUSED]) == {FUSED: FUSED}
    assert match_keys(both, [UNFUSED]) == {UNFUSED: UNFUSED}
    assert (
        match_keys(["my_pre_mlp_layernorm.weight"], ["my_mlp.linear_fc1.layer_norm_weight"]) == {}
    )


class Stateful(torch.nn.Module):
    state = torch.ones(3)

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


class OfTheEngine(Stateful):
    __module__ = "transformer_engine.pytorch.module"


@pytest.mark.ranks(1)
def test_the_engines_extra_state_is_optional_and_a_users_is_not(tmp_path):
    with ProcessGroupCollection.create(Layout(1)) as groups:
        model, _ = build(groups)
        save_checkpoint(tmp_path, 1, model)
        unwrap(model[0]).added = OfTheEngine()
        assert load_checkpoint(tmp_path, model).missing_keys == ()
        unwrap(model[0]).added = Stateful()
        with pytest.raises(CheckpointError, match=r"Missing from it: added\._extra_state"):
            load_checkpoint(tmp_path, model)

        # torch's linears have no use for it, so it need not even be on the allow-list.
        for layer in unwrap(model[0]).decoder.layers:
            layer.mlp.linear_fc2.get_extra_state = lambda: argparse.Namespace(scale=2)
        save_checkpoint(tmp_path, 2, model)
        assert load_checkpoint(tmp_path, build(groups)[0]).iteration == 2
