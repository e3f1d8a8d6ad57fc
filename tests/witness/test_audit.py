"""Faults that the audit must report by id, and healthy runs that it must not."""

import pytest
import torch
import torch.distributed as dist
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams

from pgkit import Layout, ProcessGroupCollection
from pgkit.training import (
    compute_log_probs,
    load_megatron_optimizer,
    load_megatron_param_and_grad,
    offload_megatron_optimizer,
    offload_megatron_param_and_grad,
    unwrap_model,
)
from pgkit.upstream.megatron.wrappers import inner_optimizers
from pgkit.witness import StageAudit
from tests import models
from tests.witness.runs import FP16, SHAPES, WHOLE_OPTIMIZER, findings, start

TWO_ROWS = ((2, 16),)


@pytest.mark.newest
@pytest.mark.ranks(4)
def test_dropped_foreign_and_repeated_microbatches_are_reported_by_id():
    with ProcessGroupCollection.create(Layout(4, pp=2, vpp=2)) as groups:
        run = start(groups, **models.BF16)
        ids, batch = run.batch(0)
        run.step([batch[0], *batch[2:]])
        audit = run.witness.audit(ids[:6])
        assert (audit.missing, audit.unexpected, audit.repeated) == ([2, 3], [6, 7], [])
        assert not audit.ok
        assert audit.by_stage == {
            (stage, end): StageAudit([2, 3], [6, 7])
            for stage in range(4)
            for end in ("head", "tail")
        }

        run.step(batch[1:3])
        audit = run.witness.audit(ids)
        assert (audit.missing, audit.unexpected, audit.repeated) == ([], [], [4, 5])
        assert not audit.ok
        assert run.witness.audit(ids[groups.dp.rank() :: 2]) == audit == run.witness.audit()


@pytest.mark.ranks(2)
def test_a_gradient_that_stops_between_stages_is_reported_on_the_earlier_ones():
    with ProcessGroupCollection.create(Layout(2, pp=2, vpp=2)) as groups:
        run = start(groups)
        ids, batch = run.batch(0, ((2, 16), (2, 16)))
        if groups.pp.rank() == 0:  # inside stage 2, the second row of each microbatch is cut off
            layer = unwrap_model(run.model[1]).decoder.layers[0]
            keep = torch.tensor([1.0, 0.0])[:, None]

            def cut(module, args, output):
                output[0].register_hook(lambda grad: grad * keep)

            layer.register_forward_hook(cut)
        run.step(batch)
        audit = run.witness.audit(ids)
        assert audit.missing == [1, 3]
        early = [(0, "head"), (0, "tail"), (1, "head"), (1, "tail"), (2, "head")]
        assert findings(audit) == dict.fromkeys(early, StageAudit([1, 3], []))


@pytest.mark.parametrize("ddp", [None, WHOLE_OPTIMIZER], ids=["distributed", "whole"])
@pytest.mark.ranks(2)
def test_a_replica_whose_gradients_are_lost_before_the_reduction_is_reported(ddp):
    with ProcessGroupCollection.create(Layout(2)) as groups:
        run = start(groups, ddp=ddp, prepare=zero_the_head if ddp else None)
        ids, batch = run.batch(0)
        chunk, finish = run.model[0], run.model[0].finish_grad_sync

        def lose_then_finish(**options):
            chunk.scale_gradients(1.0 - groups.dp.rank())
            finish(**options)

        chunk.finish_grad_sync = lose_then_finish
        run.step(batch)
        assert run.witness.audit(ids).missing == [2, 3, 6, 7]


@pytest.mark.ranks(2)
def test_a_step_that_one_stage_does_not_apply_is_reported_there():
    with ProcessGroupCollection.create(Layout(2, pp=2)) as groups:
        run = start(groups)
        ids, batch = run.batch(0, TWO_ROWS)
        if groups.pp.rank() == 1:
            run.optimizer.step_with_ready_grads = lambda: True
        run.step(batch)
        lost = dict.fromkeys([(1, "head"), (1, "tail")], StageAudit(ids, []))
        assert findings(run.witness.audit(ids)) == lost


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_skipped_and_failed_steps_do_not_count():
    with ProcessGroupCollection.create(Layout(2, pp=2)) as groups:
        run = start(groups, optimizer={"initial_loss_scale": 1024}, **FP16)
        ids, batch = run.batch(0, ((2, 16), (2, 16)))
        assert run.step(batch, loss_fn=lambda values, _: values * 1e9).skipped
        assert run.witness.audit(ids).missing == ids

        def fail_on_the_second(values, microbatch):
            if microbatch["witness_ids"][0, 0] == 2:
                raise ValueError("no reward")
            return -values

        with pytest.raises(ValueError, match="no reward"):
            run.step(batch, loss_fn=fail_on_the_second)
        assert not run.step(batch[1:]).skipped
        audit = run.witness.audit(ids)
        assert (audit.missing, audit.repeated) == ([0, 1], [])


@pytest.mark.ranks(1)
def test_neither_a_tiny_gradient_nor_a_zero_rate_nor_momentum_misleads():
    with ProcessGroupCollection.create(Layout(1)) as groups:
        run = start(groups, capacity=4, optimizer={"lr": 0.0}, **models.BF16)
        first, batch = run.batch(0, TWO_ROWS)
        run.step(batch, loss_fn=lambda values, _: values * 1e-25)
        second, batch = run.batch(1, TWO_ROWS)
        run.step(batch)
        assert run.witness.audit(first + second).ok

        reused, batch = run.batch(2, TWO_ROWS)
        assert reused == first
        run.step(models.global_batch(3, TWO_ROWS))
        assert run.witness.audit().missing == reused
        run.step(batch)
        assert run.witness.audit().ok


def zero_the_head(chunk):
    if chunk.post_process:
        torch.nn.init.zeros_(chunk.output_layer.weight)


def zero_the_final_norm(chunk):
    if chunk.post_process:
        torch.nn.init.zeros_(chunk.decoder.final_layernorm.weight)


def train_only_the_head(chunk):
    for name, parameter in chunk.named_parameters():
        parameter.requires_grad = name.startswith("output_layer")


def no_advantage_in_the_first_row(values, microbatch):
    return -values * torch.arange(len(values), device=values.device)[:, None]


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_a_sample_that_counts_and_gives_the_layers_no_gradient_is_not_missing():
    cases = (
        ({"prepare": zero_the_head}, None),
        ({"prepare": zero_the_final_norm}, None),
        ({"prepare": train_only_the_head}, None),
        ({}, no_advantage_in_the_first_row),
        (FP16 | {"optimizer": {"initial_loss_scale": 2}}, lambda values, _: values * 1e-12),
    )
    for layout in (Layout(pp=2), Layout(tp=2)):
        with ProcessGroupCollection.create(layout) as groups:
            for options, loss_fn in cases:
                run = start(groups, **options)
                ids, batch = run.batch(0, ((2, 8),) * 3)
                batch[1]["labels"] = batch[1]["labels"].index_fill(0, torch.tensor(1), -100)
                assert not run.step(batch[:2], loss_fn=loss_fn).skipped
                audit = run.witness.audit(ids)
                assert (audit.missing, audit.unexpected, audit.repeated) == ([3, 4, 5], [], [])
                assert all(at.missing == [3, 4, 5] for at in audit.by_stage.values())


@pytest.mark.ranks(1)
def test_detached_layers_a_detached_loss_and_a_head_of_zeros_in_a_loop_of_ones_own():
    with ProcessGroupCollection.create(Layout(1)) as groups, groups.activate():
        run = start(groups)
        layer = unwrap_model(run.model[0]).output_layer
        layer.register_forward_pre_hook(lambda _, args: (args[0].detach(), *args[1:]))
        run.step(run.batch(0, TWO_ROWS)[1])
        assert run.witness.audit().ok

        def detach_the_second(values, microbatch):
            return -values.detach() if microbatch["witness_ids"][0, 0] else -values

        run = start(groups)
        run.step(run.batch(0, TWO_ROWS * 2)[1], loss_fn=detach_the_second)
        assert run.witness.audit().missing == [2, 3]

        run = start(groups, prepare=zero_the_head)
        _, (microbatch,) = run.batch(0, TWO_ROWS)
        tokens, ids = (microbatch[key].to(groups.device) for key in ("input_ids", "witness_ids"))
        positions = torch.arange(16, device=groups.device).expand_as(tokens)
        run.model[0](tokens, positions, None, labels=tokens, witness_ids=ids)[1].sum().backward()
        run.model[0].finish_grad_sync()
        run.optimizer.step()
        assert run.witness.audit().missing == [0]


@pytest.mark.newest
@pytest.mark.parametrize("precision", [{}, models.BF16], ids=["fp32", "bf16"])
@pytest.mark.ranks(1)
def test_the_optimizer_never_sees_a_rows_gradient(precision):
    with ProcessGroupCollection.create(Layout(1)) as groups:
        run = start(groups, capacity=41, optimizer={"weight_decay": 0.5}, **precision)
        run.step(run.batch(0, TWO_ROWS)[1])
        (inner,) = inner_optimizers(run.optimizer)
        rows = [stepped for stepped in inner.get_parameters() if stepped.numel() == 41]
        assert len(rows) == 2
        for stepped in rows:
            assert stepped.shared  # what keeps a master copy out of Megatron's norm
            state = inner.state[stepped]
            assert not torch.cat([stepped, state["exp_avg"], state["exp_avg_sq"]]).any()


@pytest.mark.ranks(4)
def test_each_token_lines_up_with_its_id_through_padding_packing_sp_and_cp():
    """Every token has an id of its own. Just those with a loss have a gradient at the tail."""
    with ProcessGroupCollection.create(Layout(4, tp=2, cp=2)) as groups:
        run = start(groups, capacity=200)
        batch = models.global_batch(0, ((3, 13), (2, 11), (1, 21)))
        batch[1]["attention_mask"] = torch.arange(11) >= torch.tensor([[0], [4]])
        batch[2]["cu_seqlens"] = [0, 5, 6, 21]
        without_loss, generator = [], torch.Generator().manual_seed(0)
        for microbatch in batch:
            shape = microbatch["input_ids"].shape
            ids = run.witness.allocate(shape.numel(), optimizer=run.optimizer)
            microbatch["witness_ids"] = torch.tensor(ids, dtype=torch.int32).view(shape)
            microbatch["loss_mask"] = torch.rand(shape, generator=generator) < 0.5
            counted = microbatch["loss_mask"] & microbatch.get("attention_mask", True)
            without_loss += microbatch["witness_ids"][~counted].tolist()
        run.step(batch)
        assert run.witness.audit().by_stage[0, "tail"].missing == without_loss


@pytest.mark.ranks(1)
def test_one_counted_token_is_enough_and_a_fully_masked_sample_is_missing():
    with ProcessGroupCollection.create(Layout(1)) as groups:
        run = start(groups, **models.BF16)
        ids, (microbatch,) = run.batch(0, ((3, 16),))
        microbatch["loss_mask"] = torch.arange(16) == torch.tensor([[0], [15], [-1]])
        run.step([microbatch])
        assert run.witness.audit(ids).missing == [2]


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_inference_offload_and_microbatches_without_ids_under_overlap():
    with ProcessGroupCollection.create(Layout(2)) as groups:
        run = start(groups, ddp=models.OVERLAP, **models.BF16)
        ids, batch = run.batch(0)
        plain = models.global_batch(0, SHAPES)
        run.step(batch[:2] + plain[2:])
        with_ids, without = (compute_log_probs(run.model, b[3:]) for b in (batch, plain))
        assert with_ids[0].equal(without[0])
        run.step(plain[:2])

        offload_megatron_param_and_grad(run.model, offload_grad=True)
        offload_megatron_optimizer(run.optimizer)
        assert run.witness.allocate(1, optimizer=run.optimizer) == [8]
        assert run.witness.audit(ids).missing == ids[4:]
        load_megatron_param_and_grad(run.model, groups.device, load_grad=True)
        load_megatron_optimizer(run.optimizer)
        run.step(batch[2:])
        assert run.witness.audit(ids).ok


@pytest.mark.ranks(2)
def test_a_loop_of_ones_own_with_megatrons_optimizer_under_cp():
    with ProcessGroupCollection.create(Layout(2, cp=2)) as groups, groups.activate():
        run = start(groups, capacity=48)
        (chunk,), witness = run.model, run.witness
        config = OptimizerConfig(lr=1e-3, use_distributed_optimizer=True)
        optimizer = get_megatron_optimizer(
            config, run.model, use_gloo_process_groups=False, pg_collection=groups
        )
        ids = torch.tensor(witness.allocate(48, optimizer=optimizer)).view(3, 1, 16)
        bounds = torch.tensor([0, 4, 16], dtype=torch.int32)
        packed = PackedSeqParams("thd", bounds, bounds, max_seqlen_q=12, max_seqlen_kv=12)
        # Megatron's split gives rank 0 the first and the last quarter of each sequence.
        own = [[0, 1, 2, 3, 12, 13, 14, 15], [4, 5, 6, 7, 8, 9, 10, 11]][dist.get_rank()]
        tokens = torch.arange(8)[None]
        for given, packing in ((ids[0][:, own], None), (ids[1], None), (ids[2], packed)):
            loss = chunk(
                tokens, tokens, None, labels=tokens, packed_seq_params=packing, witness_ids=given
            )
            loss[0, 1].backward()
        chunk.finish_grad_sync()
        optimizer.prepare_grads()  # as loops that look at the norm first do
        assert witness.audit([]).ok
        optimizer.step()
        found = witness.audit([]).by_stage[0, "tail"].unexpected
        assert found == [1, 5, 16 + 1, 16 + 5, 32 + 2, 32 + 3]
