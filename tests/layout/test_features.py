import argparse
import json
import pickle

import pytest
from hypothesis import given, settings
from megatron.core import ModelParallelConfig
from omegaconf import OmegaConf

from pgkit import Layout, LayoutError
from pgkit.cli import main
from pgkit.layout.roles import ROLES, feature_roles
from pgkit.recovery import largest_layout
from pgkit.testing import layouts

pytestmark = pytest.mark.newest
VARY = ("tp", "pp", "cp", "ep", "expt_tp", "order", "ranks", "optimizer_instances", "hcp")


@settings(max_examples=40)
@given(layouts(24, vary=VARY))
def test_each_role_divides_the_ranks_and_survives_a_round_trip(layout):
    layout = Layout.from_dict(
        layout.to_dict() | {"dynamic_cp": True, "embd_stages": range(layout.pp)}
    )
    for role in {*ROLES, *feature_roles(layout)} - {"pos_embd"}:
        groups = layout.groups(role)
        assert sorted(rank for group in groups for rank in group) == sorted(layout.ranks), role
        assert all(layout.group_of(role, group[-1]) == group for group in groups), role
    written = json.loads(json.dumps(layout.to_dict()))
    assert Layout.from_dict(written) == pickle.loads(pickle.dumps(layout)) == layout
    assert eval(repr(layout)) == layout


def test_the_levels_are_those_in_megatrons_own_example():
    layout = Layout(cp=16, hcp=[2, 2, 4])
    assert [layout.group_of(f"hcp[{n}]", 5) for n in range(3)] == [(4, 5), (5, 7), (1, 5, 9, 13)]
    with pytest.raises(LayoutError, match=r"Give one of \['hcp\[0\]'"):
        layout.groups("hcp")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cp": 4, "hcp": [2, 3]}, r"hcp=\[2, 3\] multiplies to 6, but cp=4"),
        ({"cp": 4, "hcp": 4}, "hcp=4 is not a list"),
        (
            {"world_size": 6, "optimizer_instances": 4},
            r"optimizer_instances=4 must.*\[1, 2, 3, 6\]",
        ),
        ({"world_size": 4, "ep": 4, "optimizer_instances": 2}, "expt_dp = 1"),
        ({"world_size": 6, "dynamic_cp": True, "min_dynamic_cp": 4}, r"one of \[1, 2, 6\]"),
        ({"world_size": 4, "min_dynamic_cp": 2}, "needs dynamic_cp=True"),
        ({"dynamic_cp": "no"}, "neither True nor False"),
        ({"pp": 2, "embd_stages": [2]}, "embd_stages has stage 2"),
        ({"gtp_remat": 2, "optimizer_instances": 2}, "cannot combine"),
        ({"gtp_remat": 2, "gtp_sequence_shards": 2}, "must divide both cp=1"),
    ],
)
def test_a_feature_that_does_not_fit_is_refused(settings, message):
    with pytest.raises(LayoutError, match=message):
        Layout(**settings)


def test_sizes_are_read_from_a_config_however_it_is_written():
    sizes = {
        "tensor_model_parallel_size": 2,
        "context_parallel_size": 4,
        "hierarchical_context_parallel_sizes": [2, 2],
    }
    quoted = {name: str(value) for name, value in sizes.items()}
    expected = Layout(16, tp=2, cp=4, hcp=[2, 2])
    for config in (ModelParallelConfig(**sizes), OmegaConf.create(sizes), quoted | {"lr": "1e-5"}):
        assert Layout.from_config(config, 16) == expected
        assert Layout.from_config(config).world_size == 8
    assert Layout.from_config({"gtp_weight_remat_size": 2, "data_parallel_size": 2}).dp == 2
    args = argparse.Namespace(
        **sizes,
        world_size=16,
        num_distributed_optimizer_instances=2,
        hybrid_context_parallel=True,
        dynamic_context_parallel=False,
        use_tp_pp_dp_mapping=True,
    )
    more = {"optimizer_instances": 2, "dynamic_cp": True, "order": "tp-cp-ep-pp-dp"}
    assert Layout.from_config(args) == Layout.from_dict(expected.to_dict() | more)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"tp": 2}, "Megatron calls 'tensor_model_parallel_size'"),
        ({"tp_size": 2}, "Megatron calls 'tensor_model_parallel_size'"),
        ({"model": {"tensor_model_parallel_size": 2}}, "sizes are under 'model'"),
        (
            {
                "num_layers_per_virtual_pipeline_stage": 2,
                "virtual_pipeline_model_parallel_size": None,
            },
            "works out virtual_pipeline",
        ),
        ({"tensor_parallel_size": 2}, "Did you mean 'tensor_model_parallel_size'"),
        ({"num_layers_per_virtual_pipeline_stage": 2}, "virtual_pipeline_model_parallel_size"),
        ("config.yaml", "is a str"),
    ],
)
def test_a_size_that_would_be_passed_over_is_refused(config, message):
    with pytest.raises(LayoutError, match=message):
        Layout.from_config(config, 8)


def test_a_smaller_layout_keeps_what_it_can_of_each_feature():
    layout = Layout(16, cp=4, hcp=[2, 2], optimizer_instances=4, dynamic_cp=True)
    kept = {"optimizer_instances": 4, "dynamic_cp": True}
    assert largest_layout(layout, range(13)) == Layout(12, cp=4, hcp=[2, 2], **kept)
    kept["optimizer_instances"] = 2
    assert largest_layout(layout, range(3)) == Layout(2, cp=2, hcp=[2, 1], **kept)


def test_the_layout_command_shows_the_new_roles(capsys):
    flags = [
        "layout",
        "--world-size",
        "8",
        "--cp",
        "4",
        "--hcp",
        "2",
        "2",
        "--optimizer-instances",
        "2",
    ]
    assert main([*flags, "--json", "--rank", "1"]) == 0
    found = json.loads(capsys.readouterr().out)["group_of"]
    assert (found["inter_dist_opt"], found["hcp[1]"]) == ([1, 5], [1, 3])
    assert main(flags) == 0
    assert "intra_dp_cp:" in capsys.readouterr().out
