"""Microbatches in other libraries' conventions are honoured, or refused by name."""

import pytest
import torch
from megatron.core.models.gpt import GPTModel

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.testing import run_ranks
from pgkit.training import compute_log_probs, get_model, get_optimizer, gpt_layer_spec, train_step
from tests.models import VOCAB, provider, tiny_config

TOKENS = torch.arange(1, 30, 3)[None]
PLAIN = {"input_ids": TOKENS[:, :-1], "labels": TOKENS[:, 1:]}
IDS, LATE, BOUNDS = PLAIN["input_ids"], (torch.arange(9) >= 5)[None], torch.tensor([0, 4, 9])

SHIFTED = torch.nn.functional.pad(IDS[:, 1:], (0, 1), value=-100)
LAST = (torch.arange(9) == 8)[None]

SAME = [
    ({"labels": IDS}, {"labels": SHIFTED}),
    ({"labels": IDS.where(LATE, -100)}, {"labels": SHIFTED, "loss_mask": LATE.roll(-1)}),
    (
        {"labels": IDS, "cu_seqlens": BOUNDS},
        {"labels": SHIFTED.where(torch.arange(9) != 3, -100), "cu_seqlens": BOUNDS},
    ),
    ({"labels": IDS, "shift_labels": PLAIN["labels"]}, {}),
    ({"cu_seq_lens_q": BOUNDS, "cu_seq_lens_k": BOUNDS}, {"cu_seqlens": BOUNDS}),
    ({"cu_seqlens": BOUNDS, "seq_idx": LATE.roll(-1).int() + LAST}, {"cu_seqlens": BOUNDS}),
    ({"completion_mask": ~LATE, "loss_mask": LATE}, {"loss_mask": LATE}),
    ({"labels": PLAIN["labels"].where(LATE, -100), "response_mask": LATE}, {"loss_mask": LATE}),
    ({"advantages": LATE.float(), "special_tokens_mask": LATE, "seq_lengths": [9]}, {}),
    ({"pixel_values": None, "multi_modal_inputs": [{}], "num_items_in_batch": 9}, {}),
]
REFUSED = [
    ({"labels": IDS, "loss_mask": LATE}, "labels equal input_ids"),
    ({"labels": IDS.where(LAST, -100)}, "labels equal input_ids"),
    ({"completion_mask": LATE.numpy()}, "'completion_mask'"),
    ({"completion_mask": torch.ones(1, 4)}, "'completion_mask'"),
    ({"sample_weight": 0.0}, "'sample_weight'"),
    ({"seq_lengths": [[4, 5]], "cu_seqlens": [0, 9]}, "marked by 'seq_lengths'"),
    ({"completion_mask": LATE}, "'completion_mask'.*Give it as loss_mask"),
    ({"assistant_masks": LATE.int()}, "'assistant_masks'"),
    ({"loss_scale": LATE * 2.0}, "'loss_scale'"),
    ({"padding_mask": LATE}, "'padding_mask'"),
    ({"loss_masks": LATE}, "Did you mean 'loss_mask'"),
    ({"position_id": IDS}, "Did you mean 'position_ids'"),
    ({"seq_idx": LATE.int()}, "marked by 'seq_idx'"),
    ({"seq_lengths": [[4, 5]]}, "marked by 'seq_lengths'"),
    ({"attention_mask": LATE * -1e9}, "additive mask"),
    ({"attention_mask": torch.zeros(1, 9)}, "additive mask"),
    ({"attention_mask": LATE + 1}, "attention_mask holds 2"),
    ({"pixel_values": torch.ones(1, 3)}, "'pixel_values', which GPTModel.forward does not take"),
    ({"inputs_embeds": torch.ones(1, 9, 32)}, "'inputs_embeds'"),
]


@pytest.mark.ranks(1)
def test_each_form_is_honoured_or_refused():
    with ProcessGroupCollection.create(Layout()) as groups:
        model = get_model(provider(tiny_config(groups.layout, num_layers=1)), groups=groups)
        optimizer = get_optimizer(model, {"lr": 0})

        def loss(changes, **options):
            return train_step(model, optimizer, [PLAIN | changes], **options).loss

        for theirs, own in SAME:
            assert loss(theirs) == loss(own), theirs
        for theirs, message in REFUSED:
            with pytest.raises(ConfigError, match=message):
                loss(theirs)
        with pytest.raises(ConfigError, match="labels equal input_ids"):
            compute_log_probs(model, [PLAIN | {"labels": IDS}])

        repeated = torch.full_like(IDS, 3)  # shifted or not, these are the same
        assert loss({"input_ids": repeated, "labels": repeated}) > 0
        masked = loss({"completion_mask": LATE}, loss_fn=lambda v, b: -v * b["completion_mask"])
        assert masked == pytest.approx(loss({"loss_mask": LATE}) * 4 / 9)


class WithImages(GPTModel):
    def forward(self, input_ids, position_ids, *, pixel_values=None, gains=None, **options):
        hidden = self.embedding(input_ids, position_ids)
        if pixel_values is not None:
            hidden = hidden + pixel_values
        if gains is not None:
            hidden = hidden + gains.T[..., None] * torch.arange(hidden.size(-1))
        return super().forward(input_ids, position_ids, decoder_input=hidden, **options)


def with_inputs(layout):
    with ProcessGroupCollection.create(layout) as groups:
        config = tiny_config(layout, num_layers=1)
        groups.rng.seed(1)
        spec = gpt_layer_spec(config, groups=groups)
        rope = {"position_embedding_type": "rope"}
        model = get_model(
            lambda **c: WithImages(config, spec, VOCAB, 9, **rope, **c), groups=groups
        )
        gains, pixels = {"gains": IDS / 100}, {"pixel_values": torch.arange(32.0)[None]}
        plain, with_gains = compute_log_probs(model, [PLAIN, PLAIN | gains])
        assert not plain.allclose(with_gains)
        if layout.cp == 1:
            assert not plain.allclose(*compute_log_probs(model, [PLAIN | pixels]))
        moved = PLAIN | pixels | ({"attention_mask": LATE} if layout.cp == 1 else {})
        with pytest.raises(ConfigError, match="pixel_values is for the model, and cannot follow"):
            compute_log_probs(model, [moved])
        return with_gains


def test_keys_that_forward_names_reach_the_model():
    (alone,) = run_ranks(with_inputs, 1, Layout())
    torch.testing.assert_close(run_ranks(with_inputs, 2, Layout(cp=2)), [alone] * 2)
