"""The largest sizes that a config may give. They are far above those of any published model."""

from pgkit.arguments import number_spelled
from pgkit.errors import ConfigError
from pgkit.families.reads import Fields

MAX_LAYERS = 10_000
MAX_PREDICTIONS = 16
MAX_LORA_RANK = 2**14
MAX_SIZE = 2**20  # of a width, and of any size that a user's family adds
EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
PREDICTION_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_HEAD_COUNTS = (
    "num_attention_heads",
    "num_key_value_heads",
    "linear_num_key_heads",
    "linear_num_value_heads",
)
_HEAD_SIZES = (
    "head_dim",
    "v_head_dim",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "linear_key_head_dim",
    "linear_value_head_dim",
)
_LAYER_NUMBERS = (
    "first_k_dense_replace",
    "decoder_sparse_step",
    "max_window_layers",
    "sliding_window_pattern",
    "no_rope_layer_interval",
    "full_attention_interval",
)
_EXPERT_CHOICES = ("num_experts_per_tok", "experts_per_token", "n_group", "topk_group")
_WIDTHS = (
    "intermediate_size",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
)
_LIMITS = {
    **dict.fromkeys(_LAYER_NUMBERS, MAX_LAYERS),
    **dict.fromkeys(PREDICTION_COUNTS, MAX_PREDICTIONS),
    **dict.fromkeys((*EXPERT_COUNTS, *_EXPERT_CHOICES), 2**13),
    **dict.fromkeys((*_HEAD_COUNTS, "n_shared_experts", "linear_conv_kernel_dim"), 2**10),
    **dict.fromkeys(_HEAD_SIZES, 2**14),
    **dict.fromkeys(("hidden_size", "q_lora_rank", "kv_lora_rank"), 2**17),
    **dict.fromkeys((*_WIDTHS, "num_labels"), MAX_SIZE),
    **dict.fromkeys(("max_position_embeddings", "sliding_window"), 2**26),
    "vocab_size": 2**22,
    "initial_context_length": 2**22,
    "original_max_position_embeddings": 2**22,  # Megatron's YaRN keeps a row for each position
}
_MAX_IN_ALL_LAYERS = 2**18  # each expert and each head has entries of its own in the weights' list


def refuse_absurd_sizes(given: Fields, layers: int) -> None:
    """Call it before anything is listed or allocated by the sizes of a config."""
    _refuse_above_limits(given)
    for name in (*EXPERT_COUNTS, *_HEAD_COUNTS):
        if (count := layers * number_spelled(given.get(name))) > _MAX_IN_ALL_LAYERS:
            raise ConfigError(
                f"{name}={given.get(name)} and num_hidden_layers={layers} make {count:.0f} in all, "
                f"and the limit is {_MAX_IN_ALL_LAYERS}. Correct the config."
            )


def _refuse_above_limits(given: Fields) -> None:
    for name, value in given.values.items():
        if name in ("rope_scaling", "rope_parameters") and isinstance(value, dict):
            _refuse_above_limits(Fields(value, f"{name}."))
        size = value if isinstance(value, int) else number_spelled(value)  # an int may fit no float
        if name in _LIMITS and size > _LIMITS[name]:
            raise given.refuse(name, f"is too large: the limit is {_LIMITS[name]}. Correct it.")
