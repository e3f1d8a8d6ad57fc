"""Settings with which Megatron's Muon would depend on the layout, fail, or ignore them."""

from pgkit.refusals import Refusal
from pgkit.upstream.megatron.muon import coefficient_types, has_muon
from pgkit.upstream.megatron.versions import MEGATRON

_NOT_WITH_MUON = "cannot go with Muon. Turn it off, or use Adam"

WITH_MUON = (
    Refusal(
        "optimizer",
        "needs megatron-core 0.18 or later, and so Python 3.12. Upgrade them, or use Adam",
        lambda c: MEGATRON < (0, 18),
    ),
    Refusal(
        "optimizer",
        "needs the package emerging-optimizers. Install pgkit's extra, megatron-pgkit[muon]",
        lambda c: not has_muon(),
    ),
    Refusal(
        "fp16 loss_scale",
        "cannot go with Muon, which has no loss scale. Train in bf16 or fp32, without one",
    ),
    Refusal(
        "use_precision_aware_optimizer optimizer_cpu_offload embedding_min_norm", _NOT_WITH_MUON
    ),
    Refusal(
        "overlap_param_gather reduce_scatter_with_fp32_accumulation",
        "in the model's ddp_config " + _NOT_WITH_MUON,
    ),
    Refusal(
        "optimizer_instances",
        "cannot go with the layer-wise optimizer. Create the collection with one instance",
        lambda c: c.is_layer_wise,
        allowed=(1,),
    ),
    Refusal("decoupled_weight_decay", "is ignored by Muon. Leave it out", allowed=(True,)),
    Refusal("muon_scalar_optimizer", "is not supported. Give 'adam'", allowed=("adam",)),
    Refusal(
        "muon_tp_mode",
        "is not supported. Give 'duplicated' or 'distributed'",
        lambda c: c.muon_tp_mode != "blockwise",
        allowed=("duplicated", "distributed", "auto"),
    ),
    Refusal(
        "muon_tp_mode",
        "makes the update depend on the TP size. Give 'duplicated' or 'distributed'",
        lambda c: c.splits_matrices,
        allowed=("duplicated", "distributed", "auto"),
    ),
    Refusal(
        "muon_split_qkv",
        "needs whole query groups on each TP rank. Turn it off, or use a TP size that divides "
        "num_query_groups",
        lambda c: c.trains_qkv and c.model.num_query_groups % c.model.tensor_model_parallel_size,
    ),
    Refusal(
        "muon_split_qkv",
        "needs megatron-core 0.19 or later for a model with attention_output_gate. Turn it off, "
        "or upgrade",
        lambda c: c.trains_qkv and c.model.attention_output_gate and MEGATRON < (0, 19),
    ),
    Refusal(
        "muon_momentum",
        "is out of range. Give 0 to below 1",
        lambda c: not 0 <= c.muon_momentum < 1,
        allowed=(),
    ),
    Refusal(
        "muon_extra_scale_factor",
        "is out of range. Give a finite number above 0",
        lambda c: not 0 < c.muon_extra_scale_factor < float("inf"),
        allowed=(),
    ),
    Refusal(
        "muon_scale_mode",
        "is unknown. Give 'spectral', 'shape_scaling' or 'unit_rms_norm'",
        allowed=("spectral", "shape_scaling", "unit_rms_norm"),
    ),
    Refusal(
        "muon_fp32_matmul_prec",
        "is unknown. Give 'medium', 'high' or 'highest'",
        allowed=("medium", "high", "highest"),
    ),
    Refusal(
        "muon_coefficient_type",
        "is unknown. Give a set that emerging-optimizers has, such as 'quintic'",
        lambda c: c.muon_coefficient_type not in coefficient_types(),
        allowed=(),
    ),
)
