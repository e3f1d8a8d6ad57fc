"""DeepSeek-V3's layer, for a model whose rms_norm_eps is not that of its latents' norms."""

from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer

from pgkit.protocols import Config


def adapt(block: TransformerBlockSubmodules, config: Config, first: int, **options: float) -> None:
    for spec in block.layer_specs:
        spec.module = DeepseekV3Layer
        spec.params |= options


class DeepseekV3Layer(TransformerLayer):  # type: ignore[misc]
    def __init__(self, *args: object, latent_epsilon: float, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        # Transformer Engine's norms are part of the projections.
        for name in ("q_layernorm", "kv_layernorm", "linear_q_up_proj", "linear_kv_up_proj"):
            if hasattr(getattr(self.self_attention, name, None), "eps"):
                getattr(self.self_attention, name).eps = latent_epsilon
