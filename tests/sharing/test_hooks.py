"""Users' hooks and heads either give the unshared result, or the step is refused."""

import functools

import pytest
import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.training import compute_log_probs, register_pre_decoder_hook, train_step
from tests.sharing import drawn
from tests.sharing.test_step import batch_on, chunks_on, trainable


@pytest.mark.ranks(2)
def test_a_hook_that_depends_on_a_tokens_place_is_refused_on_every_rank():
    def soft_prompt(chunk, hidden):
        return torch.cat([hidden[:1] + 1, hidden[1:]]) if chunk.pre_process else None

    def centred(_chunk, hidden):
        return hidden - hidden.mean(0)

    with ProcessGroupCollection.create(Layout(2, pp=2), timeout=60) as groups:
        model, optimizer = trainable(chunks_on(groups))
        batch = batch_on(groups)
        for hook in (soft_prompt, centred):
            with register_pre_decoder_hook(model, hook):
                with pytest.raises(ConfigError, match=f"hook .*{hook.__name__} gives a token"):
                    train_step(model, optimizer, batch)
                with pytest.raises(ConfigError, match="Leave share_prefixes out"):
                    compute_log_probs(model, batch)
        with register_pre_decoder_hook(model, lambda _, hidden: hidden.tanh()):
            drawn.assert_sharing_changes_nothing(model, optimizer, batch)


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_a_torch_hook_may_look_and_changes_values_only_if_it_says_that_it_shares():
    def rolled(_module, _inputs, output):
        return output[0].roll(1, 0), output[1]

    def centred(_module, inputs):
        inputs[0].sub_(inputs[0].detach().mean(0))

    def clipped(_module, gradients):
        return tuple(None if each is None else each.clamp(-1e-3, 1e-3) for each in gradients)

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
        ):
            handle = register(hook if groups.pp.rank() == stage else lambda *_: None)
            with handle, pytest.raises(ConfigError, match=f"{hook.__name__} changes the values"):
                train_step(model, optimizer, batch)
        scaled.shares_prefixes = True
        mlp.register_forward_hook(functools.partial(scaled, 2.0))
        once = mlp.register_forward_hook(lambda *_: once.remove())
        mlp.register_forward_hook(look)
        with pytest.raises(ConfigError, match=r"activations that the hook .*look kept"):
            train_step(model, optimizer, batch, loss_fn=loss_fn)
        assert list(mlp._forward_hooks.values())[1:] == [look]
        drawn.assert_sharing_changes_nothing(
            model, optimizer, batch, loss_fn=lambda values, _: values.neg_()
        )


class Head(torch.nn.Linear):
    def __init__(self, config, tp, mix):
        super().__init__(config.hidden_size, 1)
        self.tp, self.mix, self.dropout = tp, mix, torch.nn.Dropout(0.5)
        self.weight.sequence_parallel = self.bias.sequence_parallel = True

    def forward(self, hidden, **unused):
        scores = super().forward(self.dropout(hidden))
        return self.mix(gather_from_sequence_parallel_region(scores, False, self.tp)), None


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_a_head_may_drop_out_and_gather_but_not_mix_tokens():
    def with_head(mix):
        (chunk,) = chunks_on(groups)
        chunk.output_layer = Head(chunk.config, groups.tp, mix)
        return (*trainable([chunk]), chunk.output_layer)

    options = {"output_fn": lambda output, _: output[..., 0], "loss_fn": drawn.policy_loss}
    with ProcessGroupCollection.create(Layout(2, tp=2), timeout=60) as groups:
        batch = batch_on(groups, without=["temperature"])
        for mix in (lambda scores: scores.cumsum(0), lambda scores: scores - scores.mean()):
            model, optimizer, _ = with_head(mix)
            for _ in range(2):
                with pytest.raises(ConfigError, match="head Head gives a token another value"):
                    train_step(model, optimizer, batch, **options)
        model, optimizer, head = with_head(torch.tanh)
        train_step(model, optimizer, batch, **options)
        assert head.dropout.training
        head.dropout.p = 0.0
        drawn.assert_sharing_changes_nothing(model, optimizer, batch, **options)
