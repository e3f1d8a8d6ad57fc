"""What the view reads is the state that the model would go on from."""

import torch

from pgkit import Layout, ProcessGroupCollection, training
from pgkit.checkpoint import load_checkpoint, save_checkpoint
from pgkit.testing import run_ranks
from tests.models import BF16, OVERLAP, full_weights, global_batch, provider, tiny_config


def set_then_save(folder):
    def build(seed, ddp=None, **fields):
        groups.rng.seed(seed)
        config = tiny_config(groups.layout, num_layers=1, **fields)
        model = training.get_model(provider(config), ddp_config=ddp, groups=groups)
        return model, training.get_optimizer(model, {"lr": 1e-3})

    with ProcessGroupCollection.create(Layout(2)) as groups:
        other, _ = build(2, **BF16)
        for iteration, offloaded in enumerate((False, True)):
            model, optimizer = build(1, OVERLAP, **BF16)
            training.train_step(model, optimizer, global_batch(0, ((2, 8),)))
            model[0].load_state_dict(other[0].state_dict())
            if offloaded:
                training.offload_megatron_param_and_grad(model)
                training.offload_megatron_optimizer(optimizer)
            save_checkpoint(folder, iteration, model, optimizer)
            wide, state = build(3)
            assert load_checkpoint(folder, wide, state).optimizer_restored
            found = {key: weight.bfloat16() for key, weight in full_weights(wide, groups).items()}
            expected = full_weights(other, groups)
            torch.testing.assert_close(found, expected, rtol=0, atol=0, check_dtype=False)


def test_weights_set_before_a_save_survive_an_fp32_resume(tmp_path):
    run_ranks(set_then_save, 2, tmp_path)
