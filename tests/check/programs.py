"""One training program with many settings, on `mpu`, on groups of its own or on pgkit."""

import dataclasses
import functools
import math

import torch
import torch.distributed as dist
from megatron.core import mpu, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.enums import ModelType
from megatron.core.hyper_comm_grid import HyperCommGrid
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import schedules
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module, MegatronModule

import pgkit
from pgkit import Layout, training
from pgkit.upstream.megatron.language_models import hybrid_model

VOCAB, WIDTH, LENGTH, ROWS, MICROBATCHES = 32, 16, 8, 2, 2
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 4, "mamba_num_groups": 4, "mamba_state_dim": 4}
RECOMPUTATION = {
    None: {},
    "selective": {"recompute_granularity": "selective"},
    "full": {
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
    },
}


def linear(kind, config, groups, inputs, outputs, **options):
    options |= {"config": config, "init_method": config.init_method, "tp_group": groups.tp}
    return kind(inputs, outputs, bias=config.add_bias_linear, skip_bias_add=False, **options)


class OwnLayer(MegatronModule):
    """A norm and an MLP, whose weight in the sum falls with the layer's depth."""

    def __init__(self, config, groups, layer_number):
        super().__init__(config)
        self.tp_group, self.layer_number, self.depth = groups.tp, layer_number, layer_number
        self.norm = torch.nn.LayerNorm(WIDTH)
        for parameter in self.norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel
        made = functools.partial(linear, config=config, groups=groups)
        self.up = made(tensor_parallel.ColumnParallelLinear, inputs=WIDTH, outputs=2 * WIDTH)
        self.down = made(
            tensor_parallel.RowParallelLinear,
            inputs=2 * WIDTH,
            outputs=WIDTH,
            input_is_parallel=True,
        )

    def branch(self, hidden):
        return self.down(self.up(self.norm(hidden))[0].tanh())[0]

    def forward(self, hidden):
        branch = torch.nn.functional.dropout(self.branch(hidden), self.config.hidden_dropout)
        return hidden + branch / math.sqrt(self.depth)


class OwnModel(MegatronModule):
    model_type, share_embeddings_and_output_weights = ModelType.encoder_or_decoder, False

    def __init__(self, config, groups, layer, pre_process, post_process, vp_stage):
        super().__init__(config)
        self.pre_process, self.post_process, self.vp_stage = pre_process, post_process, vp_stage
        self.pg_collection, self.tp_group = groups, groups.tp
        stages = groups.pp.size() * (config.virtual_pipeline_model_parallel_size or 1)
        count = config.num_layers // stages
        first = count * ((vp_stage or 0) * groups.pp.size() + groups.pp.rank())
        if pre_process:
            self.words = tensor_parallel.VocabParallelEmbedding(
                VOCAB,
                WIDTH,
                init_method=config.init_method,
                reduce_scatter_embeddings=config.sequence_parallel,
                config=config,
                tp_group=groups.tp,
            )
        numbers = range(first + 1, first + count + 1)
        self.layers = torch.nn.ModuleList(layer(config, groups, number) for number in numbers)
        if post_process:
            self.head = linear(tensor_parallel.ColumnParallelLinear, config, groups, WIDTH, VOCAB)

    def set_input_tensor(self, given):
        (self.given,) = given

    def forward(self, input_ids, position_ids, attention_mask, labels):
        hidden = self.words(input_ids) if self.pre_process else self.given
        if self.pre_process and not self.config.sequence_parallel:
            hidden = hidden.transpose(0, 1).contiguous()
        for layer in self.layers:
            if self.config.recompute_granularity:
                hidden = tensor_parallel.checkpoint(layer, False, hidden)
            else:
                hidden = layer(hidden)
        if not self.post_process:
            return hidden.clone()
        logits = tensor_parallel.gather_from_tensor_model_parallel_region(
            self.head(hidden)[0], self.tp_group
        )
        return torch.nn.functional.cross_entropy(logits.permute(1, 2, 0), labels, reduction="none")


@dataclasses.dataclass(frozen=True)
class Program:
    """A test plants a fault by overriding one method. Sizes are typed in, as flags would be."""

    layout: Layout
    on: str = "mpu"  # or "own groups" or "pgkit"
    model: str = "gpt"  # or "hybrid" or "own"
    experts: str | None = None  # the token dispatcher
    sequence_parallel: bool = False
    distributed: bool = False
    overlap: bool = False
    recompute: str | None = None
    tied: bool = False
    bf16: bool = False
    dropout: float = 0.0
    engine: bool = False
    gated: bool = False
    rope: bool = True
    per_token: bool = False
    layer: type = OwnLayer

    def __call__(self):
        dist.init_process_group("nccl")
        if self.on == "pgkit":
            return self.train_on_pgkit()
        groups = self.groups_of_mpu() if self.on == "mpu" else self.own_groups()
        torch.manual_seed(groups.pp.rank())
        ranks = {"tp_rank": groups.tp.rank(), "ep_rank": groups.ep.rank()}
        tensor_parallel.model_parallel_cuda_manual_seed(1, etp_rank=groups.expt_tp.rank(), **ranks)
        given = {} if self.on == "mpu" else {"pg_collection": groups}
        config = self.config()
        config.finalize_model_grads_func = self.finalize
        count = config.virtual_pipeline_model_parallel_size
        chunks = [self.wrapped(config, groups, stage, given) for stage in range(count or 1)]
        if self.overlap:
            config.no_sync_func = [c.no_sync for c in chunks] if count else chunks[0].no_sync
        settings = OptimizerConfig(
            lr=1e-2, bf16=self.bf16, use_distributed_optimizer=self.distributed
        )
        optimizer = get_megatron_optimizer(settings, chunks, use_gloo_process_groups=False, **given)
        schedule = schedules.forward_backward_no_pipelining
        if groups.pp.size() > 1:
            kind = "with_interleaving" if count else "without_interleaving"
            schedule = getattr(schedules, f"forward_backward_pipelining_{kind}")
            given = given and given | {"p2p_communicator": P2PCommunicator(groups.pp, config)}
        for step in range(2):
            for chunk in chunks:
                chunk.zero_grad_buffer()
            optimizer.zero_grad()
            schedule(
                forward_step_func=functools.partial(self.forward_step, groups),
                data_iterator=[iter(self.batches(step, groups)) for _ in chunks],
                model=chunks,
                num_microbatches=max(MICROBATCHES, self.layout.pp),
                seq_length=LENGTH,
                micro_batch_size=ROWS,
                **given,
            )
            optimizer.step()
        return None

    def train_on_pgkit(self):
        sizes = {name: getattr(self.layout, name) for name in ("tp", "pp", "vpp", "cp", "ep")}
        with pgkit.ProcessGroupCollection.create(Layout(dist.get_world_size(), **sizes)) as groups:
            groups.rng.seed(1)
            config = self.config()

            def provide(pre_process, post_process, vp_stage=None, pg_collection=None):
                return self.chunk(config, groups, pre_process, post_process, vp_stage)

            model = training.get_model(provide, ddp_config=self.ddp_settings(), groups=groups)
            optimizer = training.get_optimizer(model, {"lr": 1e-2})
            for step in range(2):
                rows = self.batches(step, groups)
                batch = [{"input_ids": row[:, :-1], "labels": row[:, 1:]} for row in rows]
                training.train_step(model, optimizer, batch)

    def groups_of_mpu(self):
        layout = self.layout
        mpu.initialize_model_parallel(
            layout.tp,
            layout.pp,
            layout.vpp,
            context_parallel_size=layout.cp,
            expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=layout.expt_tp,
        )
        groups = ProcessGroupCollection.use_mpu_process_groups()
        groups.dp = mpu.get_data_parallel_group()
        return groups

    def own_groups(self):
        """For a dense model. CP comes before TP here, unlike in Megatron's order."""
        mpu._set_global_memory_buffer()
        layout = self.layout
        grid = HyperCommGrid(
            [layout.cp, layout.tp, layout.dp, layout.pp, 1], ["cp", "tp", "dp", "pp", "ep"]
        )
        axes = {
            "tp expt_tp tp_ep": "tp",
            "cp": "cp",
            "dp": "dp",
            "pp": "pp",
            "ep": "ep",
            "tp_cp": "tp cp",
            "dp_cp expt_dp intra_dp_cp intra_expt_dp": "dp cp",
            "mp tp_ep_pp": "tp pp",
            "tp_dp_cp": "tp dp cp",
            "intra_dist_opt": "tp dp cp pp",
        }
        groups = ProcessGroupCollection()
        for roles, names in axes.items():
            vars(groups).update(dict.fromkeys(roles.split(), grid.create_pg(names.split())))
        stages = dist.get_process_group_ranks(groups.pp)
        groups.embd = groups.pp if len(stages) == 2 else groups.ep
        groups.pos_embd = groups.ep if dist.get_rank() == stages[0] else None
        return groups

    def config(self):
        layout = self.layout
        dtype = torch.bfloat16 if self.bf16 else torch.float32
        settings = {
            "num_layers": max(layout.pp * (layout.vpp or 1), 2),
            "hidden_size": WIDTH,
            "ffn_hidden_size": 2 * WIDTH,
            "num_attention_heads": 4,
            "init_method_std": 0.2,
            "hidden_dropout": self.dropout,
            "attention_dropout": self.dropout,
            "bf16": self.bf16,
            "params_dtype": dtype,
            "pipeline_dtype": dtype,
            "tensor_model_parallel_size": layout.tp,
            "pipeline_model_parallel_size": layout.pp,
            "virtual_pipeline_model_parallel_size": layout.vpp,
            "context_parallel_size": layout.cp,
            "sequence_parallel": self.sequence_parallel,
            "calculate_per_token_loss": self.per_token,
            "add_bias_linear": not (self.gated or self.experts or self.model == "hybrid"),
        } | RECOMPUTATION[self.recompute]
        if self.gated:
            settings |= {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu}
        if self.experts:
            settings |= {
                "num_moe_experts": 4,
                "moe_ffn_hidden_size": WIDTH,
                "moe_token_dispatcher_type": self.experts,
                "moe_router_load_balancing_type": "none",
                "expert_model_parallel_size": layout.ep,
                "expert_tensor_parallel_size": layout.expt_tp,
            }
        return TransformerConfig(**settings | (MAMBA if self.model == "hybrid" else {}))

    def chunk(self, config, groups, pre_process, post_process, vp_stage):
        where = {"pre_process": pre_process, "post_process": post_process, "vp_stage": vp_stage}
        if self.model == "own":
            return OwnModel(config, groups, self.layer, **where)
        options = where | {
            "vocab_size": VOCAB,
            "max_sequence_length": LENGTH,
            "share_embeddings_and_output_weights": self.tied,
            "position_embedding_type": "rope" if self.rope else "learned_absolute",
            "pg_collection": None if self.on == "mpu" else groups,
        }
        if self.model == "hybrid":
            pattern = ("ME*M" if self.experts else "M*-M")[: config.num_layers]
            return hybrid_model(config, training.hybrid_stack_spec(config), pattern, **options)
        if self.on == "pgkit":
            spec = training.gpt_layer_spec(config, vp_stage)
        elif self.engine:
            spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
                config.num_moe_experts
            )
        else:
            spec = gpt_layer_specs.get_gpt_layer_local_spec(config.num_moe_experts)
        return GPTModel(config, spec, **options)

    def ddp_settings(self):
        return {"use_distributed_optimizer": self.distributed, "overlap_grad_reduce": self.overlap}

    def wrapped(self, config, groups, stage, given):
        count, pp = config.virtual_pipeline_model_parallel_size, groups.pp
        place = stage * pp.size() + pp.rank()
        ends = place == 0, place == (count or 1) * pp.size() - 1
        model = self.chunk(config, groups, *ends, stage if count else None).cuda()
        model.model_type = ModelType.encoder_or_decoder
        for parameter in model.parameters():
            tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        self.edit(model, groups)
        if config.bf16:
            model = Float16Module(config, model)
        settings = DistributedDataParallelConfig(**self.ddp_settings())
        model = DistributedDataParallel(config, settings, model, **given)
        model.broadcast_params()
        return model

    def batches(self, step, groups):
        generator = torch.Generator().manual_seed(10 * step + groups.dp.rank())
        count = max(MICROBATCHES, self.layout.pp)
        return torch.randint(VOCAB, (count, ROWS, LENGTH + 1), generator=generator)

    def positions(self, cp):
        pieces = torch.arange(LENGTH).chunk(2 * cp.size())
        return torch.cat([pieces[cp.rank()], pieces[-1 - cp.rank()]])

    def forward_step(self, groups, batches, model):
        rows, own = next(batches), self.positions(groups.cp)
        labels = rows[:, own + 1]
        gives_logits = self.on == "own groups" and self.model == "gpt"  # its loss would need mpu

        def loss(output):
            if gives_logits:
                logits = tensor_parallel.gather_from_tensor_model_parallel_region(output, groups.tp)
                output = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none")
            return output.sum(), torch.tensor(output.numel()).int(), {}

        given = None if gives_logits else labels
        return model(rows[:, own], own.expand(ROWS, -1), None, labels=given), loss

    def edit(self, model, groups):
        pass

    def finalize(self, chunks, *args, **kwargs):
        finalize_model_grads(chunks, *args, **kwargs)
