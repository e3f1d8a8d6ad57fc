"""Both ways against Megatron's own `dist_checkpointing`."""

import shutil

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor

from pgkit import Layout, ProcessGroupCollection
from pgkit.checkpoint import (
    CheckpointError,
    build_sharded_state_dict_metadata,
    clean_metadata_for_serialization,
    load_checkpoint,
    save_checkpoint,
)
from pgkit.checkpoint.storage.listing import list_checkpoints
from pgkit.upstream.megatron.wrappers import unwrap
from tests.checkpoint.helpers import assert_identical, flip, on_first_rank, scheduler_for
from tests.models import BF16, MOE, build, full_weights

pytestmark = pytest.mark.newest


@pytest.mark.patches
@pytest.mark.ranks(2)
def test_megatron_reads_pgkits_weights(tmp_path):
    with ProcessGroupCollection.create(Layout(2, ep=2)) as groups:
        model, optimizer = build(groups, tied=True, **MOE, **BF16)
        saved = full_weights(model, groups)
        save_checkpoint(tmp_path, 100, model, optimizer, extra={"samples": 3})
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "100"
    with ProcessGroupCollection.create(Layout(2, tp=2)) as groups, groups.activate():
        model, _ = build(groups, seed=8, tied=True, **MOE, **BF16)
        module = unwrap(model[0])
        wanted = {"model": module.sharded_state_dict(metadata=build_sharded_state_dict_metadata())}
        loaded = dist_checkpointing.load(wanted, str(tmp_path / "iter_0000100"), strict="log_all")
        module.load_state_dict(loaded["model"])
        assert loaded["iteration"] == 100
        assert_identical(full_weights(model, groups), saved)


def stock_save(folder, state, metadata):
    folder.mkdir(exist_ok=True)
    content = clean_metadata_for_serialization(metadata)
    dist_checkpointing.save(state, str(folder), content_metadata=content)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_pgkit_reads_megatrons_checkpoint(tmp_path):
    folder = tmp_path / "iter_0000100"
    with ProcessGroupCollection.create(Layout(2, tp=2)) as groups, groups.activate():
        model, _ = build(groups, vocab=80, **MOE)
        saved = full_weights(model, groups)
        metadata = build_sharded_state_dict_metadata()
        moments = ShardedTensor.from_rank_offsets(
            "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.exp_avg",
            torch.ones(2),
            (0, dist.get_rank(), 2),
        )
        state = {"model": unwrap(model[0]).sharded_state_dict(metadata=metadata)}
        stock_save(folder, state | {"optimizer": moments, "samples": 3}, metadata)
    on_first_rank(lambda: (tmp_path / "latest_checkpointed_iteration.txt").write_text("100\n"))

    with ProcessGroupCollection.create(Layout(2, pp=2)) as groups:
        model, optimizer = build(groups, seed=8, vocab=72, **MOE)
        with pytest.raises(CheckpointError, match="pass weights_only=True"):
            load_checkpoint(tmp_path, model, optimizer)
        with pytest.raises(CheckpointError, match="pass its size as vocab_size="):
            load_checkpoint(tmp_path, model, optimizer, weights_only=True)
        loaded = load_checkpoint(tmp_path, model, optimizer, weights_only=True, vocab_size=72)
        assert (loaded.iteration, loaded.extra) == (100, {"samples": 3})
        with pytest.raises(CheckpointError, match="pgkit did not write it"):
            save_checkpoint(tmp_path, 100, model, optimizer)
        assert not loaded.rng_restored
        assert not loaded.optimizer_restored
        for key in ("embedding.word_embeddings.weight", "output_layer.weight"):
            saved[key] = saved[key][:72]
        assert_identical(full_weights(model, groups), saved)
        (listed,) = list_checkpoints(str(tmp_path), iteration=None, verify=True)["checkpoints"]
        assert (listed["written_by"], listed["verified"]) == ("megatron", True)

        on_first_rank(lambda: shutil.copytree(folder, tmp_path / "release"))
        on_first_rank(
            lambda: (tmp_path / "latest_checkpointed_iteration.txt").write_text("release")
        )
        assert load_checkpoint(tmp_path, model, vocab_size=72).path.name == "release"

        row = saved["output_layer.weight"][0].numpy().tobytes()
        (path,) = (path for path in folder.glob("*.distcp") if row in path.read_bytes())
        on_first_rank(lambda: flip(path, path.read_bytes().index(row)))
        with pytest.raises(CheckpointError, match=f"{path.name} is damaged.*output_layer.weight"):
            load_checkpoint(folder, model, vocab_size=72)


def test_megatrons_scheduler_still_adds_loaded_steps_to_its_own():
    scheduler = scheduler_for(torch.optim.Adam([torch.nn.Parameter(torch.ones(1))]))
    scheduler.step(2)
    scheduler.load_state_dict(scheduler.state_dict())
    assert scheduler.num_steps == 4
