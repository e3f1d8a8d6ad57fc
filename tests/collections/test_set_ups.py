"""The stores and backends that torch's docs and tests use."""

import copy
import functools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from pgkit import ConfigError, GroupError, Layout, LayoutError, ProcessGroupCollection
from pgkit.checkpoint import save_checkpoint
from pgkit.collections.collection import members_of
from pgkit.recovery import ResilientTrainer
from pgkit.testing import run_ranks
from tests.collections.helpers import members
from tests.models import build, global_batch, train

pytestmark = pytest.mark.newest
create = ProcessGroupCollection.create


class PythonStore(dist.Store):
    """No more than gloo needs, like torch's `EtcdStore`."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def set(self, key, value):
        self.inner.set(key, value)

    def get(self, key):
        return self.inner.get(key)

    def add(self, key, amount):
        return self.inner.add(key, amount)

    def wait(self, keys, *timeout):
        self.inner.wait(keys, *timeout)


def launchers_store(prefix):
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    return dist.PrefixStore(prefix, store)


def batches(step):
    return global_batch(step, ((2, 8),) * 2)


def one_step(groups):
    return train(*build(groups), groups, [0], batches)[0]


def use_groups(size, *, communicates=True):
    """Create, borrow, go to a mesh and come from one, and close."""
    everyone = tuple(range(size))
    before = len(dist.distributed_c10d._world.pg_map)
    for _ in range(2):
        with create(Layout(size, tp=size)) as groups:
            assert groups.tp.size() == size
            assert not communicates or members(groups.tp) == everyone
            with ProcessGroupCollection.from_megatron(copy.copy(groups)) as borrowed:
                assert borrowed.layout == groups.layout
            assert groups.to_device_mesh().get_group("tp") is groups.tp
    with ProcessGroupCollection(dp=dist.group.WORLD) as borrowed:
        assert not communicates or members(members_of(borrowed).group()) == everyone
    assert len(dist.distributed_c10d._world.pg_map) == before
    mesh = init_device_mesh("cpu", (size,), mesh_dim_names=("dp",))
    with ProcessGroupCollection.from_device_mesh(mesh) as groups:
        assert not communicates or members(groups.intra_dist_opt) == everyone


def steps_in_each_world(folder):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    address = f"tcp://{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    worlds = {
        "tcp://": {"backend": "gloo", "init_method": address},
        "file://": {"backend": "gloo", "init_method": f"file://{folder}/url"},
        "FileStore": {"backend": "gloo", "store": dist.FileStore(f"{folder}/store", size)},
        "pairs": {"backend": "cpu:gloo", "store": launchers_store("pairs")},
        "Python": {"backend": "GLOO", "store": PythonStore(launchers_store("python"))},
    }
    if str(dist.BackendConfig(dist.Backend("undefined"))) == "cpu:gloo":  # not on every CUDA build
        worlds["bare"] = {"store": launchers_store("bare")}
    if size == 1:
        worlds = {"HashStore": {"backend": "gloo", "store": dist.HashStore()}}
    steps = {}
    for name, options in worlds.items():
        dist.init_process_group(rank=rank, world_size=size, **options)
        use_groups(size)
        with create(Layout(size, pp=size)) as groups:
            steps[name] = one_step(groups)
        if name in ("FileStore", "HashStore", "bare"):
            with ResilientTrainer(Layout(size), build) as trainer:
                trainer.train(batches, 1)
            assert trainer.iteration == 1
        dist.barrier()
        dist.destroy_process_group()
    return steps


@pytest.mark.slow
def test_every_store_gives_the_single_rank_answer(tmp_path_factory):
    one, two = (
        run_ranks(steps_in_each_world, n, tmp_path_factory.mktemp("s"), backend=None, timeout=300)
        for n in (1, 2)
    )
    for steps in two:
        for name, step in steps.items():
            assert step == pytest.approx(one[0]["HashStore"], rel=1e-5), name


@pytest.mark.ranks(3, backend=None)
def test_a_python_store_names_a_difference_and_an_absent_member():
    rank, store = int(os.environ["RANK"]), PythonStore(launchers_store("python"))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
    with pytest.raises(LayoutError, match="tp is 1 on ranks 0-1 but 3 on ranks 2"):
        create(Layout(3, tp=3 if rank == 2 else 1))
    if rank:
        with pytest.raises(GroupError, match="Ranks 0 did not join ranks 1-2"):
            create(Layout(3), timeout=1.5)
    dist.barrier()
    with create(Layout(3)) as groups:
        assert members(groups.dp) == (0, 1, 2)
    with pytest.raises(ConfigError, match="TCPStore"):
        ResilientTrainer(Layout(3), build)


@pytest.mark.ranks(1, backend=None)
def test_one_process_plays_a_rank_of_a_fake_world(tmp_path):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    for backend, store, rank in [
        ("fake", FakeStore(), 0),
        ("fake", dist.HashStore(), 7),
        ("cpu:fake", FakeStore(), 5),
    ]:
        dist.init_process_group(backend, store=store, rank=rank, world_size=8)
        use_groups(8, communicates=False)
        with create(Layout(8, tp=2, pp=2)) as groups:
            model, optimizer = build(groups, num_layers=4)
            assert len(model[0].module.decoder.layers) == 2
            train(model, optimizer, groups, [0], batches)
            with pytest.raises(ConfigError, match="fake"):
                save_checkpoint(tmp_path, 1, model, optimizer)
        with pytest.raises(ConfigError, match="needs real ranks"):
            create(Layout(8), backend="gloo")
        with pytest.raises(ConfigError, match="fake"):
            ResilientTrainer(Layout(8), build)
        dist.destroy_process_group()


@pytest.mark.ranks(2)
def test_a_meshs_fake_dimension_does_not_make_the_other_roles_fake():
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    names = ("pp", "dp")
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=names, backend_override={"pp": "fake"})
    with ProcessGroupCollection.from_device_mesh(mesh, ep=2) as groups:
        assert members(groups.ep) == (0, 1)


def in_a_thread(store, size, rank):
    dist.init_process_group("threaded", store=store, rank=rank, world_size=size)
    use_groups(size)
    with pytest.raises(KeyError):  # once this fails, `destroy_group` need not catch it
        dist.destroy_process_group(dist.new_group())
    if size == 1:  # activate() holds for the whole process
        with create(Layout()) as groups:
            return one_step(groups)
    return None


@pytest.mark.ranks(1)
def test_ranks_may_be_threads():
    from torch.testing._internal.distributed import multi_threaded_pg

    with create(Layout()) as groups:
        expected = one_step(groups)
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    multi_threaded_pg._install_threaded_pg()
    for size in (4, 1):
        threads = ThreadPoolExecutor(size)
        work = functools.partial(in_a_thread, dist.HashStore(), size)
        steps = list(threads.map(work, range(size)))
    assert steps[0] == pytest.approx(expected, rel=1e-5)
