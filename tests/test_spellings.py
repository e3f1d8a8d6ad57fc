"""Arguments that come from a config or the environment arrive as strings."""

import os

import pytest
import torch.distributed as dist
from megatron.core import parallel_state as mpu

from pgkit import ConfigError, Layout, ProcessGroupCollection, audit_globals
from pgkit.arguments import as_count, as_flag
from pgkit.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from pgkit.models.record import is_offloaded, record_of
from pgkit.training import get_model, load_megatron_param_and_grad, offload_megatron_param_and_grad
from pgkit.upstream.megatron.wrappers import is_ddp
from tests.checkpoint.helpers import holds, rows_of
from tests.models import provider, tiny_config

create = ProcessGroupCollection.create


def test_counts():
    assert [as_count("keep", n, 1) for n in (100, "100", " 100 ", "1e2", 100.0)] == [100] * 5
    for bad in (0, "0", True, "true", 1.5, "1.5", "", "nan", "1e400", 2**63, None, [1]):
        with pytest.raises(ConfigError, match=r"keep=.* Give an int of 1 or more"):
            as_count("keep", bad, 1)


def test_flags():
    assert not any(as_flag("strict", off) for off in (False, 0, "False", "no", "0", None))
    assert all(as_flag("strict", on, absent=True) for on in (True, 1, "true", " ON ", None))
    with pytest.raises(ConfigError, match="strict='maybe' is neither"):
        as_flag("strict", "maybe")


@pytest.mark.ranks(2)
def test_checkpoint_arguments(tmp_path):
    with create(Layout(2)) as groups, groups.activate():
        groups.rng.seed(1)
        for iteration in ("1", "2", "3"):
            state = rows_of(groups, int(iteration))
            saved = save_checkpoint(tmp_path, iteration, state, keep="2", async_save="false")
            assert saved._save is None
        assert sorted(os.listdir(tmp_path))[:-1] == ["iter_0000002", "iter_0000003"]
        result = load_checkpoint(tmp_path, state, iteration="2", weights_only="false")
        assert (result.iteration, result.rng_restored, holds(state, groups, 2)) == (2, True, True)
        assert load_checkpoint(tmp_path, {}, strict="false").unexpected_keys == ("table",)
        with pytest.raises(CheckpointError, match="table"):
            load_checkpoint(tmp_path, {}, strict=None)
        with pytest.raises(ConfigError, match="strict='maybe'"):
            load_checkpoint(tmp_path, state, strict="maybe" if dist.get_rank() else True)
        with pytest.raises(ConfigError, match="The model holds str"):
            load_checkpoint(tmp_path, "gpt" if dist.get_rank() else state, groups=groups)


@pytest.mark.ranks(1)
def test_false_as_a_string_turns_a_flag_off():
    with create(Layout()) as groups, groups.activate():
        groups.rng.seed(1, vary_across_replicas="false")
        assert groups.rng.state_dict()["vary_across_replicas"] is False
        with audit_globals(strict="false") as reads:
            mpu.get_tensor_model_parallel_group()
        assert reads

        build = provider(tiny_config(groups.layout))
        assert not is_ddp(get_model(build, wrap_with_ddp="false")[0])
        [chunk] = get_model(build)
        offload_megatron_param_and_grad(chunk, offload_grad="false")
        assert (is_offloaded(chunk), bool(record_of(chunk).offloaded_grads)) == (True, False)
        offload_megatron_param_and_grad(chunk, offload_grad="true")
        load_megatron_param_and_grad(chunk, groups.device, load_grad="false")
        assert (is_offloaded(chunk), bool(record_of(chunk).offloaded_grads)) == (False, True)
