"""A program as Megatron's users write them: for GPUs, on global state, and unaware of pgkit."""

import os
import sys

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig


def forward_step(tokens, model):
    losses = model(tokens, torch.arange(8).cuda().expand(2, 8), None, labels=tokens.roll(-1, 1))
    return losses, lambda losses: (losses.mean(), losses.mean().item())


def main(tp, pp, action, folder):
    assert torch.cuda.is_available()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    parallel_state.initialize_model_parallel(tp, pp)
    model_parallel_cuda_manual_seed(tp)
    sizes = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 2}
    sizes |= {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp}
    config = TransformerConfig(**sizes, pipeline_dtype=torch.float32, init_method_std=0.3)
    ends = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    model = GPTModel(config, get_gpt_layer_local_spec(), 32, 8, **ends).cuda().eval()
    if action == "save":
        dist_checkpointing.save(model.sharded_state_dict(), folder)
    else:
        model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), folder))
    tokens = torch.arange(16, device="cuda").view(2, 8)
    losses = get_forward_backward_func()(
        forward_step_func=lambda _, model: forward_step(tokens, model),
        data_iterator=None,
        model=model,
        num_microbatches=1,
        seq_length=8,
        micro_batch_size=2,
    )
    if losses and parallel_state.get_tensor_model_parallel_rank() == 0:
        print("loss", losses[0])


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
