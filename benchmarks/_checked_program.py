"""Two steps of stock Megatron, on a GPT of 100M parameters at TP 2."""

import torch
from megatron.core import mpu, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig

VOCAB, LENGTH, MICROBATCHES = 20_480, 256, 4


def main() -> None:
    torch.distributed.init_process_group("nccl")
    mpu.initialize_model_parallel(2)
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    sizes = {"num_layers": 12, "hidden_size": 768, "num_attention_heads": 12}
    config = TransformerConfig(
        **sizes, tensor_model_parallel_size=2, hidden_dropout=0.0, attention_dropout=0.0
    )
    tied = {"share_embeddings_and_output_weights": True}
    model = GPTModel(config, get_gpt_layer_local_spec(), VOCAB, LENGTH, **tied).cuda()
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-4), [model])
    generator = torch.Generator().manual_seed(0)
    for batch in torch.randint(VOCAB, (2, MICROBATCHES, 1, LENGTH + 1), generator=generator):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        for row in batch:
            losses = model(row[:, :-1], torch.arange(LENGTH)[None], None, labels=row[:, 1:])
            (losses.mean() / MICROBATCHES).backward()
        finalize_model_grads([model])
        optimizer.step()


if __name__ == "__main__":
    main()
