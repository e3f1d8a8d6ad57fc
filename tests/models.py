"""Tiny real Megatron models and batches that tests share."""

import math

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig

from pgkit.collections.collection import members_of
from pgkit.collections.collective import gather
from pgkit.tensors.box import Box
from pgkit.tensors.model import model_shards
from pgkit.training import get_model, get_optimizer, gpt_layer_spec, train_step

VOCAB = 64
SIZES = (2, 4)  # the parallel sizes that the tiny model divides by, for layouts(sizes=...)
MOE = {"num_moe_experts": 4, "moe_router_topk": 2, "moe_token_dispatcher_type": "alltoall"}
DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1}
BF16 = {"bf16": True, "params_dtype": torch.bfloat16, "pipeline_dtype": torch.bfloat16}
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 4000}


def layers_for(*layouts):
    """The fewest layers that fit all of `layouts`, and at least two."""
    return max(2, math.lcm(*(layout.pp * (layout.vpp or 1) for layout in layouts)))


def tiny_config(layout, **overrides):
    """Sequence parallelism is on under TP. To compare unlike pipelines, give `num_layers`."""
    settings = {
        "num_layers": layers_for(layout),
        "hidden_size": 32,
        "num_attention_heads": 8,
        "num_query_groups": 4,
        "ffn_hidden_size": 48,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "init_method_std": 0.1,
        "pipeline_dtype": torch.float32,
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.vpp,
        "context_parallel_size": layout.cp,
        "sequence_parallel": layout.tp > 1,
    }
    if overrides.get("num_moe_experts"):
        settings["expert_model_parallel_size"] = layout.ep
        settings["expert_tensor_parallel_size"] = layout.expt_tp
    return TransformerConfig(**settings | overrides)


def provider(config, *, tied=False, vocab=VOCAB, positions="rope"):
    def provide(pre_process, post_process, vp_stage=None, pg_collection=None):
        return GPTModel(
            config,
            gpt_layer_spec(config, vp_stage),
            vocab_size=vocab,
            max_sequence_length=64,
            pre_process=pre_process,
            post_process=post_process,
            share_embeddings_and_output_weights=tied,
            position_embedding_type=positions,
            pg_collection=pg_collection,
            vp_stage=vp_stage,
        )

    return provide


def build(
    groups, *, seed=7, ddp=None, tied=False, vocab=VOCAB, positions="rope", eps=1e-8, **overrides
):
    """A seeded model and its optimizer. `overrides` are TransformerConfig fields."""
    groups.rng.seed(seed)
    config = tiny_config(groups.layout, **overrides)
    provide = provider(config, tied=tied, vocab=vocab, positions=positions)
    model = get_model(provide, ddp_config=ddp, groups=groups)
    return model, get_optimizer(model, {"lr": 1e-3, "adam_eps": eps})


def global_batch(step, shapes=((2, 16),) * 4):
    """One step's microbatches, the same in every process."""
    generator = torch.Generator().manual_seed(step)
    rows = [torch.randint(VOCAB, (b, s + 1), generator=generator) for b, s in shapes]
    return [{"input_ids": row[:, :-1], "labels": row[:, 1:]} for row in rows]


def own_share(microbatches, groups):
    return microbatches[groups.dp.rank() :: groups.dp.size()]


def train(model, optimizer, groups, steps, batches=global_batch, **options):
    """[(loss, grad_norm)] for each of `steps`."""
    results = (
        train_step(model, optimizer, own_share(batches(step), groups), **options) for step in steps
    )
    return [(result.loss, result.grad_norm) for result in results]


def _as_array(tensor):
    """An array pickles many times faster than a tensor. NumPy lacks bf16, which fp32 holds."""
    return tensor.detach().to("cpu", torch.promote_types(tensor.dtype, torch.float32)).numpy()


def full_weights(model, groups):
    """The whole model by checkpoint key, on every rank. It fails if replicas differ."""
    own = [
        (s.key, s.global_shape, s.box, s.tensor.dtype, _as_array(s.tensor))
        for s in model_shards(model, groups)
    ]
    everyone = gather(own, members_of(groups).group()).values()
    whole = {}
    for key, shape, box, dtype, values in (shard for shards in everyone for shard in shards):
        tensor = torch.from_numpy(values).to(dtype)
        if key not in whole:
            whole[key] = torch.full(shape, torch.nan, dtype=dtype)
        part = whole[key][box.slices_in(Box.whole(shape))]
        assert part.isnan().all() or part.equal(tensor), f"replicas of {key} differ"
        part.copy_(tensor)
    assert not any(full.isnan().any() for full in whole.values())
    return whole
