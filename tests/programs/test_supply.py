"""How Transformer Engine on a CPU reaches Megatron and programs, and leaves them again."""

import contextlib
import copy
import importlib.metadata
import importlib.util
import json
import multiprocessing
import pickle
import subprocess
import sys
from importlib import import_module
from unittest import mock

import pytest
import torch
from megatron.core import optimizer, utils
from megatron.core.extensions import transformer_engine as engine
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec, build_module

from pgkit import ConfigError, Layout, ProcessGroupCollection, replace_mpu
from pgkit.checkpoint import load_checkpoint, save_checkpoint
from pgkit.testing import run_ranks
from pgkit.training import get_model, get_optimizer, gpt_layer_spec
from pgkit.upstream.megatron.versions import MEGATRON
from pgkit.upstream.megatron.wrappers import inner_optimizers
from tests.models import MOE, VOCAB, global_batch, tiny_config, train
from tests.programs import decisions

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or engine.HAVE_TE, reason="needs neither a GPU nor the library"
)
# These decide too, and importing pgkit does not import them.
LATE = (
    "megatron.core.extensions.transformer_engine_spec_provider",
    "megatron.core.models.bert.bert_layer_specs",
    "megatron.core.models.T5.t5_spec",
    "megatron.core.models.multimodal.llava_model",
    "megatron.core.transformer.heterogeneous.linear_replacements",
)


def job_on(groups, layers, **fields):
    groups.rng.seed(7)
    config = tiny_config(groups.layout, num_layers=1, **MOE | fields)

    def provide(pg_collection, **ends):
        spec = gpt_layer_spec(config, layers=layers)
        return GPTModel(config, spec, VOCAB, 64, pg_collection=pg_collection, **ends)

    model = get_model(provide, groups=groups)
    return model, get_optimizer(model, {"lr": 1e-2, "clip_grad": 0.1})


def steps(job, groups, *numbers):
    return torch.tensor(train(*job, groups, numbers, lambda n: global_batch(n, ((2, 8),) * 2)))


def kinds(job):
    modules = {type(module).__name__ for module in job[0][0].modules()}
    return "TERowParallelLinear" in modules, type(inner_optimizers(job[1])[0].optimizer).__name__


@pytest.mark.patches
@pytest.mark.ranks(2)
def test_a_run_goes_into_the_block_and_out_of_it_by_checkpoints(tmp_path):
    with ProcessGroupCollection.create(Layout(2, ep=2)) as groups:
        expected = steps(job_on(groups, None), groups, 0, 1, 2, 3)
        found = [steps(job := job_on(groups, None), groups, 0)]
        for number, layers in enumerate(("transformer_engine", None), start=1):
            save_checkpoint(tmp_path, number, *job)
            with replace_mpu():
                load_checkpoint(tmp_path, *(job := job_on(groups, layers)))
                assert kinds(job) == (bool(layers), "FusedAdam")
                found.append(steps(job, groups, number))
                save_checkpoint(tmp_path / "inside", number, *job)
            load_checkpoint(tmp_path / "inside", *(job := job_on(groups, None)))
        assert kinds(job) == (False, "AdamW")
        found.append(steps(job, groups, 3))
    torch.testing.assert_close(torch.cat(found), expected)


def decided_inside_and_after():
    """Rank 0 imports some modules before the block, and rank 1 inside it."""
    late = torch.distributed.get_rank() == 1
    for name in () if late else LATE:
        import_module(name)
    before = None if late else decisions.decisions(decisions.loaded())
    with replace_mpu():
        for name in LATE:
            import_module(name)
    after = decisions.decisions(decisions.loaded())
    from pgkit.emulation.engine.supply import supplied

    with supplied():  # a second time, and without the other patches
        return before, after, decisions.loaded(), decisions.decisions(decisions.loaded())


@pytest.mark.slow
@pytest.mark.patches
def test_megatron_decides_as_if_the_library_had_been_there_at_import_and_then_as_if_not():
    (before, after, modules, inside), (_, after_late, _, inside_late) = run_ranks(
        decided_inside_and_after, 2
    )
    done = subprocess.run(
        [sys.executable, "-m", "tests.programs.decisions"],
        input=json.dumps(modules),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    expected = json.loads(done.stdout.splitlines()[-1])
    assert sum(expected[name] != before[name] for name in expected.keys() & before.keys()) > 100
    assert inside == expected
    assert inside_late == expected
    assert after == after_late
    assert before.items() <= after.items()


@pytest.mark.newest
@pytest.mark.ranks(1)
def test_it_is_there_only_inside_the_block_and_refuses_what_it_lacks():
    early = engine.TELinear, engine.TERowParallelLinear
    config = tiny_config(Layout())
    with replace_mpu(), ProcessGroupCollection.create(Layout()) as groups, groups.activate():
        import transformer_engine.pytorch as te
        from megatron.core import fp8_utils
        from transformer_engine.common import recipe

        assert importlib.metadata.version("transformer-engine") == str(utils.get_te_version())
        assert "transformer_engine" not in {d.name for d in importlib.metadata.distributions()}
        assert optimizer.Adam is te.optimizers.FusedAdam
        assert not fp8_utils.is_float8tensor(torch.ones(1))
        assert not hasattr(te, "make_graphed_callables")
        with pytest.raises(ConfigError, match="make_graphed_callables needs a GPU"):
            te.make_graphed_callables(print, ())
        for name in ("delayed", "tensorwise", "blockwise", "mxfp8"):
            in_fp8 = tiny_config(Layout(), fp8="e4m3", fp8_recipe=name, fp8_param=True)
            for is_init in (False, True):
                with pytest.raises(ConfigError, match=r"FP8 .*fp8_\w+\) needs a GPU"):
                    fp8_utils.get_fp8_context(in_fp8, is_init=is_init)
        scaling = recipe.DelayedScaling(fp8_format=recipe.Format.HYBRID)
        off = te.fp8_autocast(enabled=False, fp8_recipe=scaling)
        with off, pytest.raises(ConfigError, match="fp8_autocast"):
            te.fp8_autocast(fp8_recipe=scaling)
        assert te.autocast(enabled=False)(te.is_bf16_available)() is True
        assert te.is_fp8_available() is te.is_nvfp4_available(return_reason=True)[0] is False
        with pytest.raises(ConfigError, match=r"lacks LayerNormMLP\. Use LayerNormLinear"):
            te.LayerNormMLP(8, 16)
        with pytest.raises(ConfigError, match=r"TELinear .* inside the block, or .*`pgkit run`"):
            MLP(config, MLPSubmodules(*early), ffn_hidden_size=8)
    assert importlib.util.find_spec("transformer_engine") is None
    assert str(utils.get_te_version()) in ("None", "0.0.0")
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("transformer-engine")

    with mock.patch("torch.cuda.is_available", return_value=True), replace_mpu():
        assert importlib.util.find_spec("transformer_engine") is None
        for build in (lambda: build_module(ModuleSpec(early[0])), early[0]):
            with pytest.raises(ConfigError, match=r"TELinear needs .* which is not installed"):
                build()

    real = importlib.util.module_from_spec(importlib.util.spec_from_loader("real", None))
    sys.modules["transformer_engine"] = real
    for has_gpu in (True, False):
        with mock.patch("torch.cuda.is_available", return_value=has_gpu), replace_mpu():
            assert (import_module("transformer_engine") is real) == has_gpu
    assert sys.modules.pop("transformer_engine") is real


@pytest.mark.ranks(1)
@pytest.mark.warm("engine")
def test_what_outlives_the_block_names_it():
    with ProcessGroupCollection.create(Layout()) as groups:
        with replace_mpu():
            fusions = ("apply_rope_fusion", "moe_permute_fusion")
            jobs = {name: job_on(groups, None, **{name: True}) for name in fusions}
            library = import_module("transformer_engine.pytorch")
            layer = library.Linear(2, 2)
            saved = pickle.dumps(layer)
            optimizer = pickle.dumps(library.optimizers.FusedAdam(layer.parameters()))
            assert pickle.loads(saved).weight.equal(layer.weight)
        for name, job in jobs.items():
            with pytest.raises(ConfigError, match=rf"{name}=True .* replace_mpu\(\)"):
                steps(job, groups, 0)
        with pytest.raises(ConfigError, match=r"only inside replace_mpu\(\)"):
            job_on(groups, "transformer_engine")
    assert copy.deepcopy(layer).weight.equal(layer.weight)
    for each in (saved, optimizer):
        with pytest.raises(ConfigError, match=r"inside replace_mpu\(\) .* state_dict"):
            pickle.loads(each)


@pytest.mark.ranks(1)
@pytest.mark.warm("engine")
def test_a_step_refuses_the_fused_rope_that_megatron_gets_wrong():
    cases = (("rotary_interleaved", True, (0, 17)), ("yarn_rotary_scaling_factor", 4.0, (0, 20)))
    with replace_mpu(), ProcessGroupCollection.create(Layout()) as groups:
        for name, value, mended in cases:
            job = job_on(groups, None, apply_rope_fusion=True)
            setattr(job[0][0].config, name, value)
            refused = pytest.raises(ConfigError, match="apply_rope_fusion=True drops")
            with refused if mended > MEGATRON else contextlib.nullcontext():
                steps(job, groups, 0)


@pytest.mark.slow
@pytest.mark.ranks(1)
def test_a_process_that_is_spawned_inside_the_block_gets_the_library_when_it_asks():
    spawn = multiprocessing.get_context("spawn")
    with replace_mpu(), spawn.Pool(1) as pool:
        layer = import_module("transformer_engine.pytorch").Linear(2, 3)
        assert not pool.apply(eval, ["'torch' in __import__('sys').modules"])
        assert pool.apply_async(getattr, [layer, "out_features"]).get(200) == 3
    with spawn.Pool(1) as pool:
        assert pool.apply(importlib.util.find_spec, ["transformer_engine"]) is None


@pytest.mark.slow
@pytest.mark.ranks(1)
def test_peft_works_in_every_block_and_between_them():
    def adapted(home):
        peft = pytest.importorskip("peft")
        layers = torch.nn.Sequential(import_module(home).Linear(2, 2))
        return peft.get_peft_model(layers, peft.LoraConfig(target_modules=["0"]))(torch.ones(2))

    assert adapted("torch.nn").requires_grad
    for _ in range(2):
        with replace_mpu():
            assert adapted("transformer_engine.pytorch").requires_grad
        assert adapted("torch.nn").requires_grad
