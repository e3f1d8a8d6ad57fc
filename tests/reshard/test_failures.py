"""Bad input fails on every rank, and a `Resharder` leaves nothing behind."""

import copy
import gc
import os
import weakref

import pytest
import torch
import torch.distributed as dist
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from pgkit import ConfigError, GroupError, Layout, LayoutError
from pgkit.checkpoint import load_checkpoint, save_checkpoint
from pgkit.reshard import Resharder, ReshardError
from pgkit.training import get_model, unwrap_model
from pgkit.upstream.megatron.versions import MEGATRON
from tests import models
from tests.collections.helpers import resources
from tests.reshard.sides import Built, assert_same, bare, resharder, side, weights

LEFT, RIGHT = Layout(ranks=[0]), Layout(pp=2, ranks=[1, 2])


def rebuilt(built, **options):
    return (
        built if built.model is None else Built(built.groups, bare(built.groups, seed=3, **options))
    )


@pytest.mark.newest
@pytest.mark.ranks(3)
def test_different_models_are_refused_on_every_rank():
    with side(LEFT, seed=1) as a, side(RIGHT, seed=2) as b:
        for held, wanted, message in (
            ({}, {"qk_layernorm": True}, r"target has .*self_attention\.[qk]_layernorm"),
            ({}, {"ffn_hidden_size": 64}, r"linear_fc1\.weight has shape \(2, 96, 32\).*\(2, 128"),
            ({"tied": True}, {}, r"weights=True and the target .*=False.*output_layer\.weight"),
            ({}, {"tied": True}, r"weights=False and the target .*=True.*output_layer\.weight"),
            ({}, {"vocab": 65}, r"word_embeddings\.weight has shape \(64, 32\).*vocab_size="),
            ({}, {"num_attention_heads": 4, "num_query_groups": 2}, "num_attention_heads=8"),
        ):
            with pytest.raises(ReshardError, match=message):
                resharder(rebuilt(a, **held), rebuilt(b, **wanted))


@pytest.mark.ranks(3)
def test_one_ranks_mistake_is_raised_on_all():
    rank = dist.get_rank()
    with side(LEFT, seed=1) as a, side(RIGHT, seed=2) as b:
        with pytest.raises(ReshardError, match=r"^(Rank 2 failed .*)?The target is on ranks 1-2"):
            resharder(a, Built(RIGHT) if rank == 2 else b)
        with pytest.raises(ReshardError, match="The model holds str"):
            resharder(a, Built(b.groups, "model") if rank == 1 else b)
        with pytest.raises(LayoutError, match="bucket_bytes is '4096' on ranks 0-1"):
            resharder(a, b, bucket_bytes=4096 * (1 + rank // 2))
        with pytest.raises(ConfigError, match="bucket_bytes=0"):
            resharder(a, b, bucket_bytes=0)
        with pytest.raises(ReshardError, match="64 rows, fewer than vocab_size=65"):
            resharder(a, b, vocab_size=65)
        with pytest.raises(ConfigError, match="passes that side's Layout as source="):
            Resharder(None, b.model, target=RIGHT)

        with resharder(a, b) as moving:
            before = weights(b)
            if rank == 2:
                b.model[0].double()
            with pytest.raises(ReshardError, match=r"Rank 2 .*float64.*Make a new Resharder"):
                moving.run()
            if rank == 2:
                b.model[0].float()
            assert_same(weights(b), before)
            moving.run()
            assert_same(weights(b), weights(a))

        if rank == 1:
            b.model[0].sharded_state_dict = lambda **_: {}
        with pytest.raises(ReshardError, match=r"leaves out embedding\.word_embeddings\.weight"):
            resharder(a, b)


@pytest.mark.ranks(2)
def test_a_missing_chunk_or_wrapper_is_refused():
    options = {"num_layers": 4, "tied": True}  # so the optimizer's cut falls inside a parameter
    with (
        side(Layout(pp=2, vpp=2), seed=1, **options) as a,
        side(Layout(2), seed=2, trainable=True, **options, **models.BF16) as b,
    ):
        with pytest.raises(ReshardError, match=r"decoder\.(final_layernorm|layers)"):
            Resharder(a.model[:1], b.model)
        with (
            Resharder(a.model, unwrap_model(b.model)) as moving,
            pytest.raises(ReshardError, match="in its DDP wrapper"),
        ):
            moving.run()


@pytest.mark.ranks(1)
def test_a_module_that_was_replaced_is_not_sent_stale():
    with side(LEFT, seed=1) as a, side(LEFT, seed=2) as b, resharder(a, b) as moving:
        decoder = a.model[0].decoder
        decoder.final_layernorm = copy.deepcopy(decoder.final_layernorm)
        with pytest.raises(ReshardError, match=r"final_layernorm.*no longer in the source"):
            moving.run()


@pytest.mark.skipif(MEGATRON >= (0, 21), reason="the setting then needs Transformer Engine")
@pytest.mark.ranks(1)
def test_a_target_whose_optimizer_hides_its_masters_is_refused(tmp_path):
    def precision_aware(model):
        config = OptimizerConfig(lr=1e-3, bf16=True, params_dtype=torch.bfloat16)
        config.use_distributed_optimizer = True
        # Set afterwards, because the config's own check asks for Transformer Engine.
        config.use_precision_aware_optimizer_no_fp8_or_ds_fp8 = True
        return get_megatron_optimizer(
            config, model, use_gloo_process_groups=False, pg_collection=a.groups
        )

    with side(LEFT, seed=1) as a, a.groups.activate():
        provide = models.provider(models.tiny_config(LEFT, **models.BF16))
        target = get_model(provide)
        with Resharder(a.model, target) as moving:
            precision_aware(target)
            with pytest.raises(ReshardError, match=r"precision_aware.*next step would undo"):
                moving.run()
        with Resharder(target, a.model) as moving:
            moving.run()  # as a source it is only read
        save_checkpoint(tmp_path, 1, a.model)
        with pytest.raises(ConfigError, match=r"precision_aware.*next step would undo"):
            load_checkpoint(tmp_path, target)


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_an_unwrapped_source_with_a_gather_pending_is_not_sent_stale():
    with (
        side(Layout(2), seed=1, trainable=True, ddp=models.OVERLAP) as a,
        side(Layout(tp=2), seed=2) as b,
        Resharder(unwrap_model(a.model), b.model) as moving,
    ):
        models.train(a.model, a.optimizer, a.groups, [0])
        moving.run()
        a.model[0].start_param_sync(force_sync=True)
        assert_same(weights(b), weights(a))


@pytest.mark.ranks(2)
def test_closing_leaves_nothing():
    with side(Layout(tp=2), seed=1) as a, side(Layout(pp=2), seed=2) as b:
        before, closed = resources(), []
        for _ in range(5):
            with resharder(a, b) as moving:
                moving.run()
            moving.close()
            closed.append(moving)
        assert resources() == before
        with pytest.raises(GroupError, match="is closed"):
            moving.run()

        other = rebuilt(b)
        weight = weakref.ref(next(other.model[0].parameters()))
        moving = resharder(a, other)
        moving.close()
        del other
        gc.collect()
        assert weight() is None
        outliving = resharder(a, b)
    with outliving, pytest.raises(ReshardError, match="collection is closed"):
        outliving.run()


@pytest.mark.ranks(2, expendable=[1])
def test_a_lost_peer_is_an_error_not_a_hang():
    with (
        side(Layout(ranks=[1]), seed=1) as a,
        side(Layout(ranks=[0]), seed=2) as b,
        resharder(a, b, timeout=60) as moving,
    ):
        moving.run()
        dist.barrier()
        if dist.get_rank() == 1:
            os._exit(0)
        for message in ("Resharding failed", "failed in the middle of a run"):
            with pytest.raises(GroupError, match=message):
                moving.run()
