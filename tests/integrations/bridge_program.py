"""A user's script for Megatron-Bridge on GPUs: Hugging Face files in, three steps, files out."""

import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from megatron.bridge import AutoBridge
from megatron.bridge.training import config as settings
from megatron.bridge.training.callbacks import CallbackManager
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain


@dataclass
class Rows(settings.DatasetProvider):
    file: str = ""
    seq_length: int = 16
    skip_getting_attention_mask_from_dataset: bool = True

    def build_datasets(self, context):
        same = {"loss_mask": torch.ones(16), "position_ids": torch.arange(16)}
        rows = torch.load(self.file)
        return [{"tokens": row[:-1], "labels": row[1:], **same} for row in rows], None, None


def main(folder, output, decentralized):
    bridge = AutoBridge.from_hf_pretrained(folder / "model")
    model = bridge.to_megatron_provider()
    model.tensor_model_parallel_size, model.sequence_parallel, model.seq_length = 2, True, 16
    config = settings.ConfigContainer(
        model=model,
        train=settings.TrainingConfig(train_iters=3, global_batch_size=4, micro_batch_size=2),
        validation=settings.ValidationConfig(eval_iters=0),
        optimizer=settings.OptimizerConfig(
            lr=1e-2, min_lr=1e-2, adam_eps=1e-4, clip_grad=0.5, use_distributed_optimizer=True
        ),
        scheduler=settings.SchedulerConfig(
            lr_decay_style="constant", start_weight_decay=0.1, end_weight_decay=0.1
        ),
        ddp=settings.DistributedDataParallelConfig(use_distributed_optimizer=True),
        dataset=Rows(file=str(folder / "rows.pt"), dataloader_type="single", num_workers=0),
        logger=settings.LoggerConfig(log_interval=1),
        tokenizer=settings.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=255),
        checkpoint=settings.CheckpointConfig(save=str(output / "checkpoints"), save_interval=3),
        dist=settings.DistributedInitConfig(
            use_decentralized_pg=decentralized, use_gloo_process_groups=not decentralized
        ),
    )

    def export(run):  # Bridge's search for adapters reads `mpu`, which decentralized groups lack
        bridge.save_hf_pretrained(run.model, output, merge_adapter_weights=False)

    callbacks = CallbackManager()
    callbacks.register("on_train_end", export)
    pretrain(config, forward_step, callbacks)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), "--use-decentralized-pg" in sys.argv)
