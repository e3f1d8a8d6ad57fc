"""GLM-4.5 and later: DeepSeek's experts, with plain attention and a partial rotary embedding."""

from pgkit.arguments import Json
from pgkit.families.deepseek_v3 import PREDICTION_NAMES, SIGMOID_ROUTING
from pgkit.families.family import Family


def _prepare(config: Json) -> Json:
    """Its output projection never has a bias."""
    own = {"qkv_bias": config["attention_bias"], "qk_norm": config["use_qk_norm"]}
    return config | own | {"attention_bias": False}


FAMILY = Family(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    {**SIGMOID_ROUTING, "num_key_value_heads": 8, "partial_rotary_factor": 0.5}
    | {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
    | {"attention_bias": False, "qkv_bias": False, "use_qk_norm": False, "qk_norm": False}
    | {"num_local_experts": 128, "moe_intermediate_size": 1408, "first_k_dense_replace": 1}
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0},
    fixed={"scoring_func": "sigmoid"},
    prepare=_prepare,
    experts_field="n_routed_experts",
    prediction_names=PREDICTION_NAMES,
)
