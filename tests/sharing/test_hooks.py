"""Users' hooks and heads either give the unshared result, or the step is refused."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.training import compute_log_probs, register_pre_decoder_hook, train_step
from tests.sharing import drawn
from tests.sharing.test_step import batch_on, chunks_on, trainable


@pytest.mark.ranks(2)
def test_a_pre_decoder_hook_that_tells_copies_apart_is_refused_on_every_rank():
    def soft_prompt(chunk, hidden):
        return torch.cat([hidden[:1] + 1, hidden[1:]]) if chunk.pre_process else None

    def noisy(scale, _chunk, hidden):
        return hidden + scale * torch.randn_like(hidden)

    def add_a_hook(*_):
        added.enter_context(register_pre_decoder_hook(model, lambda *_: None))

    ids, added = torch.tensor([3, 4, 5, 3, 4, 6])[None], contextlib.ExitStack()
    batch = {"input_ids": ids, "labels": ids + 1, "cu_seqlens": torch.tensor([0, 3, 6])}
    batch = [batch | {"share_prefixes": True}]
    with ProcessGroupCollection.create(Layout(2, pp=2), timeout=60) as groups:
        model, optimizer = trainable(chunks_on(groups))
        for hook, name in ((soft_prompt, "soft_prompt"), (functools.partial(noisy, 0.1), "noisy")):
            with register_pre_decoder_hook(model, hook):
                with pytest.raises(ConfigError, match=f"hook .*{name}.* different values"):
                    train_step(model, optimizer, batch)
                with pytest.raises(ConfigError, match="Leave share_prefixes out"):
                    compute_log_probs(model, batch)
        adding = model[0].module.register_forward_pre_hook(add_a_hook)
        with adding, added, pytest.raises(ConfigError, match="added during a step"):
            train_step(model, optimizer, batch)
        noisy.shares_prefixes = True
        with register_pre_decoder_hook(model, hook):
            assert train_step(model, optimizer, batch).grad_norm > 0


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_a_torch_hook_may_look_and_changes_values_only_if_it_says_that_it_shares():
    def rolled(_module, _inputs, output):
        return output[0].roll(1, 0), output[1]

    def centred(_module, inputs):
        inputs[0].sub_(inputs[0].detach().mean(0))

    def clipped(_module, gradients):
        return tuple(None if each is None else each.clamp(-1e-3, 1e-3) for each in gradients)

    def clipping_later(_module, _inputs, output):
        output[0].register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))

    def scaled(factor, _module, _inputs, output):
        return output[0] * factor, output[1]

    def look(_module, _inputs, output):
        kept.append(output[0])
        return output

    def loss_fn(values, _microbatch):
        return kept[-1].square().mean() - values

    with ProcessGroupCollection.create(Layout(2, pp=2), timeout=60) as groups:
        model, optimizer = trainable(chunks := chunks_on(groups))
        batch, mlp, kept = batch_on(groups), chunks[0].decoder.layers[0].mlp, []
        for stage, register, hook in (
            (0, mlp.register_forward_hook, rolled),
            (1, mlp.register_forward_pre_hook, centred),
            (0, mlp.linear_fc1.register_full_backward_pre_hook, clipped),
            (1, mlp.register_forward_hook, clipping_later),
        ):
            handle = register(hook if groups.pp.rank() == stage else lambda *_: None)
            with (
                handle,
                pytest.raises(ConfigError, match=f"{hook.__name__}.* of a .* changes values"),
            ):
                train_step(model, optimizer, batch)
        scaled.shares_prefixes = True
        mlp.register_forward_hook(functools.partial(scaled, 2.0))
        once = mlp.register_forward_hook(lambda *_: once.remove())
        mlp.register_forward_hook(look)
        with pytest.raises(ConfigError, match=r"activations that the hook .*look kept"):
            train_step(model, optimizer, batch, loss_fn=loss_fn)
        assert list(mlp._forward_hooks.values())[1:] == [look]
        with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
            drawn.assert_sharing_changes_nothing(
                model,
                optimizer,
                batch,
                loss_fn=lambda values, _: torch.nn.Softplus()(values.neg_()),
            )
        model, optimizer = trainable(chunks := chunks_on(groups, **drawn.RECOMPUTE))
        chunks[0].decoder.layers[0].register_forward_hook(look)
        with pytest.raises(ConfigError, match=r"activations that the hook .*look kept"):
            train_step(model, optimizer, batch, loss_fn=loss_fn)


class Head(torch.nn.Linear):
    """Each score depends on its place, and on the row's first token."""

    gather_output = False

    def __init__(self, config, tp):
        super().__init__(config.hidden_size, 1)
        self.tp = tp
        self.weight.sequence_parallel = self.bias.sequence_parallel = True

    def forward(self, hidden, **unused):
        self.kept = hidden / hidden.norm(dim=-1, keepdim=True)
        scores = gather_from_sequence_parallel_region(super().forward(self.kept), False, self.tp)
        place = torch.arange(len(scores), device=scores.device)[:, None, None]
        return scores * place.cos() + scores[:1], None


@pytest.mark.newest
@pytest.mark.ranks(4)
def test_a_head_and_a_pre_decoder_hook_get_the_samples_whole():
    def by_length(chunk, hidden):
        if chunk.pre_process:
            dist.all_reduce(torch.ones(1, device=hidden.device), group=groups.dp)
        return hidden.tanh() * len(hidden) ** 0.1

    ids = torch.tensor([[4, 5, 6, 7, 8, 9, 0], [4, 5, 6, 7, 3, 3, 3], [4, 5, 9, 9, 0, 0, 0]])
    options = {"output_fn": lambda output, _: output[..., 0], "loss_fn": drawn.policy_loss}
    for layout in (Layout(4, tp=2, cp=2), Layout(4, pp=2, vpp=2)):
        with ProcessGroupCollection.create(layout, timeout=120) as groups:
            chunks = chunks_on(groups, num_layers=4)
            if chunks[-1].post_process:
                chunks[-1].output_layer = Head(chunks[-1].config, groups.tp)
            model, optimizer = trainable(chunks)
            # The second replica has nothing to share.
            own = ids + groups.dp.rank() * torch.arange(3)[:, None]
            rows = {"input_ids": own, "attention_mask": ids > 0, "advantage": ids / 9}
            batch = [rows | {"share_prefixes": True}]
            if groups.dp.size() == 1:
                batch += batch_on(groups, without=["temperature"])
            register_pre_decoder_hook(model, by_length)
            if dist.get_rank() == 0:
                register_pre_decoder_hook(model, lambda *_: None)
                once = register_pre_decoder_hook(model, lambda *_: once.remove())  # noqa: B023
            drawn.assert_sharing_changes_nothing(model, optimizer, batch, **options)

            if groups.tp_cp.size() == 1:  # so that the head has kept the rows' first tokens

                def with_penalty(values, _microbatch, last=chunks[-1]):
                    return values + last.output_layer.kept[:4, :, 0].sum()

                chunks[-1].decoder.register_forward_hook(lambda *_: None)
                options["loss_fn"] = with_penalty
                drawn.assert_sharing_changes_nothing(model, optimizer, batch, **options)
