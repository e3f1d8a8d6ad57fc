"""Megatron runs that the releases saved, in `released/`. Its `run.py` says how they were made."""

import json
import pickle
import tarfile
from pathlib import Path

import attrs
import pytest
import torch.distributed as dist

import pgkit
from pgkit import Layout, ProcessGroupCollection, checkpoint, recovery, reshard, training, witness
from pgkit.checkpoint import CheckpointError, load_checkpoint
from pgkit.checkpoint.storage import own_classes
from pgkit.checkpoint.storage.pickles import decode, encode, encode_loadable
from pgkit.testing import run_ranks
from tests.checkpoint.released.run import LAYOUT, LLAMA, Run

pytestmark = pytest.mark.newest
ARCHIVES = sorted((Path(__file__).parent / "released").glob("*.tar.xz"))


def resume(folder, layout):
    expected = json.loads((folder / "next.json").read_text())
    with ProcessGroupCollection.create(layout) as groups:
        run = Run(groups, seed=6)
        loaded = load_checkpoint(folder, *run.state)
        assert (loaded.iteration, loaded.missing_keys, loaded.unexpected_keys) == (2, (), ())
        assert (loaded.optimizer_restored, loaded.rng_restored) == (True, layout == LAYOUT)
        audit = run.witness.audit()
        assert (run.witness.allocated, audit.missing) == (4, [1])
        found = run.go_on()
    assert found["losses"] == pytest.approx(expected["losses"], abs=1e-5)
    if layout == LAYOUT and dist.get_rank() == 0:
        assert found["draws"] == expected["draws"]

    extra, result = loaded.extra, loaded.extra["result"]
    assert result == training.StepResult(expected["last_loss"], result.grad_norm, 12, False)
    assert "metrics={}" in repr(extra)
    assert (extra["audit"].missing, extra["coords"]) == ([1], LAYOUT.coords(1))
    assert extra["loaded"].iteration == 1
    assert extra["plan"].ranks[0].target_bytes == (
        reshard.plan_reshard(LLAMA, LAYOUT, Layout(1)).ranks[0].target_bytes
    )
    assert (extra["vocabulary"], extra["vocabulary"].unpadded) == (16, 15)


def resume_all(folders):
    for folder in folders:
        for layout in (LAYOUT, Layout(2, pp=2), Layout(2)):
            resume(folder, layout)
        with ProcessGroupCollection.create(Layout(2)) as groups:
            smaller = Run(groups, seed=6, vocab_size=14).model
            with pytest.raises(CheckpointError, match=r"has shape \(16, 8\)"):
                load_checkpoint(folder, smaller)


def test_each_releases_run_goes_on_as_it_did_on_any_layout(tmp_path):
    assert len(ARCHIVES) >= 2
    for path in ARCHIVES:
        with tarfile.open(path) as archive:
            archive.extractall(tmp_path / path.name, filter="data")
    run_ranks(resume_all, 2, [tmp_path / path.name for path in ARCHIVES])


def test_the_table_has_each_public_value_class_under_the_path_that_it_is_stored_with():
    hold_code = (training.Encoder, training.Media)  # a load must not build these unasked
    for module in (pgkit, checkpoint, recovery, reshard, training, witness):
        for kind in (getattr(module, name) for name in module.__all__):
            if isinstance(kind, type) and attrs.has(kind) and kind not in hold_code:
                assert list(own_classes.own_classes_in(pickle.dumps(kind, 2)).values()) == [kind]


def test_a_class_that_moved_is_found_through_the_table(monkeypatch):
    monkeypatch.setitem(own_classes.MOVED_CLASSES, "pgkit.before._module.Coords", "pgkit.Coords")
    stored = encode(LAYOUT.coords(1)).replace(b"pgkit.layout._layout", b"pgkit.before._module")
    assert decode(stored, "extra") == LAYOUT.coords(1)


class LooksUp:
    def __reduce__(self):
        return getattr, (Layout, "to_dict")


def test_a_layout_is_stored_and_opens_no_way_to_other_attributes():
    value = [Layout(4, tp=2, optimizer_instances=2), recovery.Recovery((3,), LAYOUT, "start", 0, 1)]
    for allow in ((), [Layout, getattr]):
        assert decode(encode_loadable(value, "extra"), "extra", allow) == value
    with pytest.raises(CheckpointError, match="looks up 'to_dict' with getattr"):
        decode(encode(LooksUp()), "extra")


def test_a_layout_that_a_release_pickled_loads_without_a_checkpoint():
    stored = (
        b"c__builtin__\ngetattr\np0\n(cpgkit.layout._layout\nLayout\np1\nVfrom"
        b"_dict\np2\ntp3\nRp4\n((dp5\nVversion\np6\nI1\nsVworld_size\np7\nI4\nsVtp\n"
        b"p8\nI2\nsVpp\np9\nI1\nsVcp\np10\nI1\nsVep\np11\nI1\nsVexpt_tp\np12\nI2\nsVvp"
        b"p\np13\nNsVorder\np14\nVtp-cp-ep-dp-pp\np15\nsVranks\np16\nNstp17\nRp18"
        b"\n."
    )
    assert pickle.loads(stored) == Layout(4, tp=2)
