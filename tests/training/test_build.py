import copy
import functools
import logging

import pytest
import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.transformer.module import Float16Module, MegatronModule
from omegaconf import OmegaConf

from pgkit import ConfigError, Layout, MissingGroupError, ProcessGroupCollection
from pgkit.testing import run_ranks
from pgkit.training import (
    get_model,
    get_optimizer,
    init_megatron_optim_config,
    train_step,
    unwrap_model,
    wrap_model,
)
from tests.models import BF16, MOE, build, full_weights, global_batch, provider, tiny_config, train

create = ProcessGroupCollection.create


class Recorder(MegatronModule):
    def __init__(self, config, **arguments):
        super().__init__(config)
        self.arguments = arguments
        self.weight = torch.nn.Parameter(torch.full((3,), float(dist.get_rank())))


@pytest.mark.newest
@pytest.mark.ranks(4)
def test_get_model_calls_the_provider_per_chunk_and_wraps_the_result():
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    logging.getLogger("pgkit").addHandler(handler)
    logging.getLogger("pgkit").setLevel(logging.INFO)
    with create(Layout(4, pp=2, vpp=2)) as groups:
        stage, config = groups.pp.rank(), tiny_config(groups.layout, **BF16)
        ddp_config = OmegaConf.create({"overlap_grad_reduce": "true", "bucket_size": "1e4"})
        model = get_model(functools.partial(Recorder, config), ddp_config=ddp_config, groups=groups)
        for index, (chunk, inner) in enumerate(zip(model, unwrap_model(model), strict=True)):
            assert inner.arguments == {
                "pre_process": (stage, index) == (0, 0),
                "post_process": (stage, index) == (1, 1),
                "vp_stage": index,
                "pg_collection": groups,
            }
            assert type(chunk) is DistributedDataParallel
            assert type(unwrap_model(chunk, DistributedDataParallel)) is Float16Module
            assert inner.model_type == ModelType.encoder_or_decoder
            assert inner.weight.tolist() == [2 * stage] * 3  # the first replica's
            assert (inner.weight.dtype, inner.weight.main_grad.dtype) == (
                torch.bfloat16,
                torch.float,
            )
            assert inner.weight.tensor_model_parallel is False
            assert chunk.ddp_config.use_distributed_optimizer
            assert chunk.ddp_config.bucket_size == 10_000
        expected = f"6 parameters on tensor rank 0, pipeline rank {stage}"
        assert [record.getMessage() for record in records] == [expected] * (groups.dp.rank() == 0)


@pytest.mark.ranks(4)
def test_an_encoder_decoder_model_is_split_at_the_given_stage():
    def provide(config, pre_process, post_process, add_encoder, add_decoder):
        return Recorder(config, flags=(pre_process, post_process, add_encoder, add_decoder))

    def flags(layout, split):
        with create(layout) as groups:
            maker = functools.partial(provide, tiny_config(layout))
            (chunk,) = get_model(
                maker, wrap_with_ddp=False, pipeline_split_rank=split, groups=groups
            )
            return tuple(map(int, chunk.arguments["flags"]))

    by_stage = [(1, 1, 1, 0), (1, 0, 0, 1), (0, 0, 0, 1), (0, 1, 0, 1)]
    assert flags(Layout(pp=4), 1) == by_stage[dist.get_rank()]
    assert flags(Layout(4), 0) == flags(Layout(4), 1) == (1, 1, 1, 1)
    with pytest.raises(ConfigError, match="from 1 to 3"):
        flags(Layout(pp=4), 4)
    with pytest.raises(ConfigError, match="cannot be interleaved"):
        flags(Layout(4, pp=2, vpp=2), 1)


@pytest.mark.ranks(4)
def test_mistakes_are_named():
    provide = provider(tiny_config(Layout(), num_layers=4))
    with pytest.raises(MissingGroupError, match="groups="):
        get_model(provide)
    with create(Layout(4, pp=2, vpp=2)) as groups, groups.activate():
        with pytest.raises(ConfigError, match="set pipeline_model_parallel_size=2, virtual"):
            get_model(provide)
        with pytest.raises(ConfigError, match="must take vp_stage"):
            get_model(lambda pre_process, post_process: None)
        with pytest.raises(ConfigError, match="returned a NoneType"):
            get_model(lambda **_: None)
    turned = Layout(tp=2, ep=2, order="ep-tp-dp")
    with create(turned) as groups, pytest.raises(ConfigError, match="Put 'tp' before 'ep'"):
        build(groups, **MOE)
    with create(Layout(4)) as groups, groups.activate():
        with pytest.raises(ConfigError, match="Did you mean 'overlap_grad_reduce'"):
            get_model(provide, ddp_config={"overlap_grad_reduction": True})
        bare = get_model(provide, wrap_with_ddp=False)
        assert type(bare[0]) is GPTModel
        with pytest.raises(ConfigError, match="wrap_model"):
            get_optimizer(bare, {"lr": 1})
        model = wrap_model(bare, ddp_config=DistributedDataParallelConfig())
        with pytest.raises(ConfigError, match="in DDP already"):
            wrap_model(model)
        with pytest.raises(ConfigError, match="no learning rate"):
            get_optimizer(model, {})
        with pytest.raises(ConfigError, match="True for the optimizer but False"):
            get_optimizer(model, init_megatron_optim_config({"lr": 1}))
        sgd = get_optimizer(model, {"optimizer": "SGD", "lr": 0.1})
        first, second = (train_step(model, sgd, global_batch(0)[:1]).loss for _ in range(2))
        assert second < first


@pytest.mark.ranks(1)
def test_without_a_seed_of_its_own_a_collection_follows_torchs():
    with create(Layout()) as groups:
        models = []
        for seed in (1, 2, 1):
            torch.manual_seed(seed)
            models += get_model(provider(tiny_config(Layout())), wrap_with_ddp=False, groups=groups)
        first, second, third = (model.output_layer.weight for model in models)
        assert (first.equal(second), first.equal(third)) == (False, True)


@pytest.mark.newest
@pytest.mark.ranks(1)
@pytest.mark.parametrize("role", ["embd", "pos_embd", "expt_dp", "intra_dist_opt"])
def test_a_role_that_training_needs_is_named(role):
    with create(Layout()) as groups:
        roles = {name: group for name, group in vars(copy.copy(groups)).items() if name != role}
        with pytest.raises(MissingGroupError, match=f"no {role} group"):
            build(ProcessGroupCollection(**roles))


@pytest.mark.newest
@pytest.mark.ranks(1)
def test_megatrons_scheduler_decays_to_its_own_min_lr():
    with create(Layout()) as groups:
        _, optimizer = build(groups, **MOE)
        scheduler = OptimizerParamScheduler(
            optimizer, 0, 1e-3, 1e-5, 1, 4, "linear", 0, 0, 4, "constant"
        )
        scheduler.step(4)
        assert {group["lr"] for group in optimizer.param_groups} == {1e-5}


def initial(layout, seed, options):
    def with_head(**arguments):
        model = provider(tiny_config(layout, **options), vocab=96 * layout.tp)(**arguments)
        if model.post_process:
            model.value_head = torch.nn.Linear(32, 1)
            model.decoder.final_layernorm.weight.data.fill_(3)
        return model

    with create(layout) as groups:
        groups.rng.seed(seed)
        streams = groups.rng.state_dict()
        weights = full_weights(get_model(with_head, groups=groups), groups)
        torch.testing.assert_close(groups.rng.state_dict()["tracker"], streams["tracker"])
        return {key: value[:96] for key, value in weights.items()}  # without vocabulary padding


def test_a_seed_fixes_the_weights_and_the_provider_has_the_last_word():
    options = MOE | {"init_method": torch.nn.init.xavier_uniform_, "init_method_std": 0.5}
    options |= {"embedding_init_method_std": 2.0, "num_layers": 4}
    (single,) = run_ranks(initial, 1, Layout(), 1, options)
    spread = run_ranks(initial, 4, Layout(tp=2, pp=2, ep=2, expt_tp=1), 1, options)[0]
    (other,) = run_ranks(initial, 1, Layout(), 2, options)
    del single["output_layer.weight"], spread["output_layer.weight"]  # Xavier's sees the padding
    torch.testing.assert_close(spread, single, rtol=0, atol=0)

    assert (single["decoder.final_layernorm.weight"] == 3).all()
    random = [key for key, value in single.items() if value.max() > value.min()]
    assert len(random) == 7
    assert not any(single[key].equal(other[key]) for key in random)
    qkv = single["decoder.layers.self_attention.linear_qkv.weight"]
    assert qkv.abs().max() == pytest.approx((6 / (64 + 32)) ** 0.5, rel=0.01)
    assert len(qkv.flatten(0, 1).unique(dim=0)) == 4 * 64
    projection = single["decoder.layers.self_attention.linear_proj.weight"]
    assert projection.std() == pytest.approx(0.5 / (2 * 4) ** 0.5, rel=0.05)
    assert single["embedding.word_embeddings.weight"].std() == pytest.approx(2.0, rel=0.05)


@pytest.mark.ranks(2)
def test_a_model_built_without_initialisation_has_the_right_gradient_norm():
    with create(Layout(tp=2)) as groups:
        model, optimizer = build(groups)
        blank, blank_optimizer = build(groups, perform_initialization=False)
        blank[0].load_state_dict(model[0].state_dict())
        marks = [
            [(p.tensor_model_parallel, p.partition_dim, p.partition_stride) for p in m.parameters()]
            for m in (blank[0], model[0])
        ]
        assert marks[0] == marks[1]
        assert train(blank, blank_optimizer, groups, [0]) == train(model, optimizer, groups, [0])
