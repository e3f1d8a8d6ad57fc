"""A user's family, whole: EXAONE 4 has no norm before attention or the MLP, and one after each."""

import torch
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_layer import TransformerLayer

from pgkit import hf

NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")


class PostNormLayer(TransformerLayer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        for name, part in zip(NORMS, (self.self_attention, self.mlp), strict=True):
            norm = torch.nn.RMSNorm(self.config.hidden_size, self.config.layernorm_epsilon)
            norm.weight.sequence_parallel = self.config.sequence_parallel
            self.add_module(name, norm)
            part.register_forward_hook(lambda _, inputs, out, norm=norm: (norm(out[0]), None))


def layers(block, config, first):
    for spec in block.layer_specs:
        spec.module = PostNormLayer
        spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = IdentityOp


def weights(model, rows):
    yield from (row for row in rows if not row.key.endswith("layer_norm_weight"))
    for name in NORMS:
        yield hf.WeightRow(f"{name}.weight", {f"{name}.weight": model.hidden})


hf.register_family(
    hf.Family(
        "exaone4",
        "Exaone4ForCausalLM",
        {"rms_norm_eps": 1e-5},
        fixed={"qk_norm": True},
        only={"sliding_window": None},
        weights=weights,
        layers=layers,
    )
)
