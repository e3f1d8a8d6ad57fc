"""One script through every feature, with Megatron's globals alone and without them."""

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu

from pgkit import Layout, ProcessGroupCollection, checkpoint, hf, training
from pgkit.reshard import Resharder
from pgkit.testing import run_ranks
from pgkit.witness import install_witness
from tests.collections.helpers import init_mpu
from tests.models import VOCAB, global_batch


def script(folder, with_mpu):
    dist.init_process_group()
    layout = Layout(tp=2, pp=2, ep=2, expt_tp=1)
    given = {}
    if with_mpu:
        init_mpu(layout)
    else:
        given["groups"] = ProcessGroupCollection.create(layout)
    torch.manual_seed(1)

    def load():
        chunks = hf.from_pretrained(folder / "start", wrap_with_ddp=False, **given)
        witness = install_witness(chunks, 16)
        model = training.wrap_model(chunks)
        return model, training.get_optimizer(model, {"lr": 1e-3}), witness

    def step(number, model, optimizer, witness):
        (microbatch,) = global_batch(number, ((2, 9),))
        ids = torch.tensor(witness.allocate(2, optimizer=optimizer))
        microbatch["witness_ids"] = ids[:, None].expand(2, 9)
        return training.train_step(model, optimizer, [microbatch]).loss

    model, optimizer, witness = load()
    step(0, model, optimizer, witness)
    checkpoint.save_checkpoint(folder / f"saved {with_mpu}", 1, model, optimizer)
    loss = step(1, model, optimizer, witness)

    model, optimizer, witness = load()
    assert checkpoint.load_checkpoint(folder / f"saved {with_mpu}", model, optimizer).rng_restored
    training.offload_megatron_param_and_grad(model, offload_grad=True)
    training.load_megatron_param_and_grad(model, "cpu", load_grad=True)
    assert step(1, model, optimizer, witness) == loss
    assert witness.audit(range(4)).ok
    assert checkpoint.build_sharded_state_dict_metadata(**given)["dp_cp_group"].size() == 1
    assert checkpoint.get_rng_state(**given).global_shape == (2, 2, 1)

    with ProcessGroupCollection.create(Layout(4, ep=4)) as other:
        rollout = hf.from_pretrained(folder / "start", wrap_with_ddp=False, groups=other)
        with Resharder(model, rollout) as resharder:
            resharder.run()
        moved = dict(hf.iter_weights(rollout))
    torch.testing.assert_close(moved, dict(hf.iter_weights(model)), rtol=0, atol=0)
    hf.save_pretrained(model, folder / f"tuned {with_mpu}")
    assert mpu.is_initialized() == with_mpu
    return loss


@pytest.mark.slow
def test_a_script_gives_the_same_with_mpu_alone_as_without_it(tmp_path):
    import transformers  # here, or each rank would import it

    config = transformers.MixtralConfig(
        vocab_size=VOCAB,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=4,
        attention_dropout=0.1,
    )
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path / "start")
    with_mpu, without = (
        run_ranks(script, 4, tmp_path, flag, backend=None) for flag in (True, False)
    )
    assert with_mpu == without
