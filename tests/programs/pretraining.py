"""The least that drives `megatron.training` in megatron-core 0.21, unaware of pgkit."""

import torch
from megatron.core import mpu
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import (
    GPTDatasetConfig,
    MockGPTDataset,
    MockGPTLowLevelDataset,
)
from megatron.core.enums import ModelType
from megatron.core.utils import get_batch_on_this_cp_rank
from megatron.training import argument_utils, get_args, get_tokenizer, global_vars, pretrain
from megatron.training.arguments import parse_and_validate_args


def datasets(sizes, vp_stage=None):
    MockGPTLowLevelDataset.size = 300  # every rank would shuffle the samples of 100,000 documents
    plain = dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), False)
    length = get_args().seq_length
    config = GPTDatasetConfig(
        1, length, tokenizer=get_tokenizer(), mid_level_dataset_surplus=0.005, **plain
    )
    return BlendedMegatronDatasetBuilder(MockGPTDataset, sizes, lambda: True, config).build()


def forward_step(batches, model):
    batch = {name: value.cuda(non_blocking=True) for name, value in next(batches).items()}
    batch = get_batch_on_this_cp_rank(batch, False, mpu.get_context_parallel_group())
    losses = model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])

    def summed(losses):
        count = torch.tensor(losses.numel(), device="cuda")
        return losses.sum(), count, {"lm loss": torch.stack([losses.sum().detach(), count])}

    return losses, summed


if __name__ == "__main__":
    datasets.is_distributed = True
    args = parse_and_validate_args()
    model = argument_utils.gpt_config_from_args(args)
    run = argument_utils.pretrain_cfg_container_from_args(args, model)
    global_vars.set_run_config(run)
    pretrain(run, datasets, ModelType.encoder_or_decoder, forward_step)
