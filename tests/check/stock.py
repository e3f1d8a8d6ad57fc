"""A program on `mpu` with Megatron's own model, DDP, schedule and optimizer. It knows no pgkit."""

import dataclasses

import torch
import torch.distributed as dist
from megatron.core import mpu, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.module import Float16Module

LENGTH, MICROBATCHES = 8, 2
PADDING = torch.arange(LENGTH) >= torch.tensor([[7], [2]])


@dataclasses.dataclass
class Program:
    """Its sizes are not taken from the groups, so the reference must be forced."""

    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    vpp: int | None = None
    config: dict = dataclasses.field(default_factory=dict)
    spec: dict = dataclasses.field(default_factory=dict)
    forward: dict = dataclasses.field(default_factory=dict)
    ddp: dict = dataclasses.field(default_factory=dict)
    smoothing: float = 0.0
    masked: bool = False
    engine: bool = False

    def __call__(self):
        dist.init_process_group("nccl")
        mpu.initialize_model_parallel(
            self.tp,
            self.pp,
            self.vpp,
            context_parallel_size=self.cp,
            expert_model_parallel_size=self.ep,
        )
        torch.manual_seed(0)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        config = self.configured()
        stages = config.virtual_pipeline_model_parallel_size
        chunks = [self.chunk(config, stage) for stage in (range(stages) if stages else [None])]
        distributed = self.ddp.get("use_distributed_optimizer", False)
        settings = OptimizerConfig(lr=1e-2, bf16=config.bf16, use_distributed_optimizer=distributed)
        optimizer = get_megatron_optimizer(settings, chunks)
        for step in range(2):
            optimizer.zero_grad()
            for chunk in chunks:
                chunk.zero_grad_buffer()
            get_forward_backward_func()(
                forward_step_func=self.forward_step,
                data_iterator=[self.batches(step) for _ in chunks],
                model=chunks,
                num_microbatches=MICROBATCHES,
                seq_length=LENGTH,
                micro_batch_size=2,
            )
            optimizer.step()

    def configured(self):
        settings = {
            "num_layers": self.pp * (self.vpp or 1),
            "hidden_size": 16,
            "num_attention_heads": 4,
            "init_method_std": 0.2,
            "tensor_model_parallel_size": self.tp,
            "pipeline_model_parallel_size": self.pp,
            "virtual_pipeline_model_parallel_size": self.vpp,
            "context_parallel_size": self.cp,
            "expert_model_parallel_size": self.ep,
            "pipeline_dtype": torch.float32,
            "finalize_model_grads_func": finalize_model_grads,
        }
        kind = MLATransformerConfig if "kv_lora_rank" in self.config else TransformerConfig
        return kind(**settings | self.config)

    def chunk(self, config, stage):
        wanted = {
            name: getattr(config, name) for name in ("qk_layernorm", "multi_latent_attention")
        }
        specs = gpt_layer_specs
        make = (
            specs.get_gpt_layer_with_transformer_engine_spec
            if self.engine
            else specs.get_gpt_layer_local_spec
        )
        where = {"ignore_virtual": False, "vp_stage": stage}
        model = GPTModel(
            config,
            make(config.num_moe_experts, **wanted | self.spec),
            vocab_size=16 * (1 + config.tensor_model_parallel_size),  # padded by the layout
            max_sequence_length=LENGTH,
            pre_process=mpu.is_pipeline_first_stage(**where),
            post_process=mpu.is_pipeline_last_stage(**where),
            share_embeddings_and_output_weights=True,
            position_embedding_type="rope",
            vp_stage=stage,
        ).cuda()
        if self.config.get("bf16"):
            model = Float16Module(config, model)
        return DistributedDataParallel(config, DistributedDataParallelConfig(**self.ddp), model)

    def batches(self, step):
        generator = torch.Generator().manual_seed(10 * step + mpu.get_data_parallel_rank())
        return iter(torch.randint(32, (MICROBATCHES, 2, LENGTH + 1), generator=generator))

    def forward_step(self, batches, model):
        rows, cp = next(batches), mpu.get_context_parallel_group()
        pieces = torch.arange(LENGTH).chunk(2 * cp.size())
        own = torch.cat([pieces[cp.rank()], pieces[-1 - cp.rank()]])
        tokens, labels = rows[:, :-1][:, own], rows[:, 1:][:, own]
        more = {k: v[:, own] if torch.is_tensor(v) else v for k, v in self.forward.items()}
        if self.smoothing:
            logits = model(tokens, None, None, **more)
            losses = tensor_parallel.vocab_parallel_cross_entropy(logits, labels, self.smoothing)
        else:
            losses = model(tokens, None, None, labels=labels, **more)
        counted = ~PADDING[:, own] if self.masked else torch.ones_like(labels)
        return losses, lambda losses: ((losses * counted).sum(), counted.sum().int(), {})
