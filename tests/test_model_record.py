"""What pgkit knows of a model goes with the model, and no name of the user's is mistaken for it."""

import copy
import dataclasses
import pickle

import pytest
import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule

from pgkit import ConfigError, Layout, ProcessGroupCollection, hf, training
from pgkit.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from pgkit.models.record import ModelExtension, record_of
from pgkit.reshard import Resharder
from pgkit.testing import run_ranks
from pgkit.upstream.megatron.versions import MEGATRON
from pgkit.upstream.megatron.wrappers import inner_optimizers
from pgkit.witness import install_witness
from tests.collections.test_collective import LLAMA
from tests.models import BF16, MOE, build, full_weights, global_batch, train
from tests.witness.runs import Run, unwrapped

pytestmark = pytest.mark.newest
create = ProcessGroupCollection.create
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def model_of(config, described, groups, **options):
    def provide(**chunk):
        spec = training.gpt_layer_spec(config)
        return GPTModel(config, spec, **training.gpt_model_kwargs(described), **chunk)

    groups.rng.seed(3)
    return training.get_model(provide, groups=groups, **options)


def as_pickled_by_the_first_release(config):
    """A plain `TransformerConfig`, with attributes beside its fields."""
    old = object.__new__(TransformerConfig)
    vars(old).update(vars(config))
    old.hf_config = vars(old).pop("origin").config
    return pickle.loads(pickle.dumps(old))


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    "fields",
    [
        {"attention_bias": True},
        {"rope_scaling": YARN, "pad_token_id": 1},
        {"model_type": "mixtral", "num_key_value_heads": 2, "num_experts_per_tok": 1},
    ],
)
def test_a_copy_of_a_converted_config_gives_the_same_model(fields):
    described = LLAMA | fields

    def trained(config):
        model = model_of(config, described, groups)
        train(model, training.get_optimizer(model, {"lr": 0.1}), groups, range(2))
        return full_weights(model, groups), dict(hf.iter_weights(model))

    with create(Layout()) as groups:
        config = training.convert_config(described, groups=groups)
        expected = trained(config)
        for copier in (dataclasses.replace, copy.deepcopy, as_pickled_by_the_first_release):
            torch.testing.assert_close(trained(copier(config)), expected, rtol=0, atol=0)
        torch.testing.assert_close(trained(pickle.loads(pickle.dumps(config))), expected)


@pytest.mark.ranks(1)
def test_only_a_config_with_absent_biases_refuses_to_become_a_plain_one():
    with create(Layout()) as groups, groups.activate():
        plain = TransformerConfig(**dataclasses.asdict(training.convert_config(LLAMA)))
        assert plain.hidden_size == 16
        biased = training.convert_config(LLAMA | {"attention_bias": True})
        with pytest.raises(TypeError, match="absent_biases"):
            TransformerConfig(**dataclasses.asdict(biased))


def with_child(groups, name, value):
    chunks = unwrapped(groups)
    chunks[0].add_module(name, torch.nn.Linear(2, 2, bias=False, device=groups.device))
    torch.nn.init.constant_(chunks[0].get_submodule(name).weight, value)
    return chunks


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", ["witness", "chained_head", "chained_0", "optimizer"])
def test_a_users_module_is_a_weight_whatever_its_name(name, tmp_path):
    with create(Layout()) as groups:
        source = with_child(groups, name, 1)
        save_checkpoint(tmp_path, 0, source, torch.optim.SGD(source[0].parameters()))
        for fill in (
            lambda model: load_checkpoint(tmp_path, model, weights_only=True),
            lambda model: load_checkpoint(tmp_path, model, torch.optim.SGD(model[0].parameters())),
            lambda model: Resharder(source, model).run(),
        ):
            fill(target := with_child(groups, name, 2))
            assert target[0].get_submodule(name).weight.tolist() == [[1, 1], [1, 1]]
        for weights_only in (False, True):
            with pytest.raises(CheckpointError, match=f"Unexpected in it: {name}.weight"):
                load_checkpoint(tmp_path, unwrapped(groups), weights_only=weights_only)


@pytest.mark.ranks(1)
def test_a_users_module_named_witness_is_neither_replaced_nor_left_out_of_an_export():
    with create(Layout()) as groups:
        config = training.convert_config(LLAMA, groups=groups)
        model = model_of(config, LLAMA, groups, wrap_with_ddp=False)
        model[0].witness = torch.nn.Linear(2, 2, device=groups.device)
        with pytest.raises(ConfigError, match=r"no place for witness\.bias"):
            hf.iter_weights(model)
        with pytest.raises(ConfigError, match=r"\.witness of its own"):
            install_witness(model, 4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("layout", "options"), [(Layout(pp=2, vpp=2), BF16), (Layout(tp=2, ep=2, expt_tp=1), MOE)]
)
def test_a_deep_copy_of_a_witnessed_model_trains_alike_and_has_its_own_witness(layout, options):
    def trained(chunks, witness):
        model = training.wrap_model(chunks)
        run = Run(groups, model, training.get_optimizer(model, {"lr": 1e-2}), witness)
        ids, batch = run.batch(0)
        with pytest.raises(ConfigError, match="capacity is 40"):
            run.step([batch[0] | {"witness_ids": batch[0]["witness_ids"] + 40}])
        result = run.step(batch[1:])
        assert (ids, witness.audit().missing) == (list(range(8)), [0, 1])
        return result.grad_norm, [list(chunk.parameters()) for chunk in model]

    with create(layout) as groups:
        chunks = unwrapped(groups, **options)
        original = chunks, install_witness(chunks, 40)
        with groups.activate():
            twin = copy.deepcopy(original)
        torch.testing.assert_close(trained(*twin), trained(*original), rtol=0, atol=0)


@pytest.mark.ranks(1)
def test_a_copy_of_an_offloaded_model_is_offloaded_and_comes_back_by_itself():
    with create(Layout()) as groups, groups.activate():
        model, batch = unwrapped(groups), global_batch(0)[:1]
        expected = training.compute_log_probs(model, batch)
        training.offload_megatron_param_and_grad(model)
        twin = copy.deepcopy(model)
        with pytest.raises(ConfigError, match="offloaded"):
            training.compute_log_probs(twin, batch)
        training.load_megatron_param_and_grad(twin, groups.device)
        assert training.compute_log_probs(twin, batch)[0].equal(expected[0])
        with pytest.raises(ConfigError, match="offloaded"):
            training.compute_log_probs(model, batch)


@pytest.mark.ranks(1)
def test_a_plain_module_still_pickles_after_pgkit_has_had_it(tmp_path):
    with create(Layout()) as groups:
        module = torch.nn.Linear(2, 2)
        save_checkpoint(tmp_path, 0, module, groups=groups)
        torch.save(module, tmp_path / "module")
        again = torch.load(tmp_path / "module", weights_only=False)
        assert load_checkpoint(tmp_path, again, groups=groups).iteration == 0


class Doubling(MegatronModule, ModelExtension):
    """Has one cache that Megatron refreshes, and one that it refreshes as an extension."""

    def __init__(self, config, value):
        super().__init__(config)
        self.weight = torch.nn.Parameter(torch.tensor([value]))
        self.by_megatron = self.by_extension = None

    def refresh_cache(self):
        self.by_megatron = 2 * self.weight.item()

    def weights_changed(self):
        self.by_extension = 2 * self.weight.item()


@pytest.mark.patches
@pytest.mark.ranks(1)
def test_whoever_writes_weights_has_caches_refreshed(tmp_path):
    def model(value):
        chunks = unwrapped(groups)
        chunks[0].doubling = Doubling(chunks[0].config, value).to(groups.device)
        record_of(chunks[0]).extensions.append(chunks[0].doubling)
        return chunks

    with create(Layout()) as groups:
        save_checkpoint(tmp_path, 0, model(3.0))
        for write, expected in (
            (lambda target: load_checkpoint(tmp_path, target), 6),
            (lambda target: Resharder(model(4.0), target).run(), 8),
            (training.wrap_model, 2),
        ):
            write(target := model(1.0))
            assert target[0].doubling.by_extension == expected
            assert target[0].doubling.by_megatron == (expected if MEGATRON >= (0, 20) else None)


def moments_come_back(folder):
    with create(Layout()) as groups:
        model, optimizer = build(groups, **BF16)
        expected = train(model, optimizer, groups, range(2))
        for use in (
            lambda *state: save_checkpoint(folder, 0, *state),
            lambda *state: load_checkpoint(folder, *state),
        ):
            model, optimizer = build(groups, **BF16)
            training.offload_megatron_optimizer(optimizer)
            use(model, optimizer)
            states = [s for inner in inner_optimizers(optimizer) for s in inner.state.values()]
            on_host = [state["exp_avg"].data for state in states]
            assert on_host
            training.load_megatron_optimizer(optimizer)
            for state, before in zip(states, on_host, strict=True):
                assert state["exp_avg"].device == groups.device
                assert state["exp_avg"].data_ptr() != before.data_ptr()  # on a CPU it moves too
            torch.testing.assert_close(train(model, optimizer, groups, range(2)), expected)


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.cuda)])
def test_moments_made_while_an_optimizer_is_offloaded_come_back_with_it(backend, tmp_path):
    run_ranks(moments_come_back, 1, tmp_path, backend=backend)
