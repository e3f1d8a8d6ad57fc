"""What a converted config turns on where there is a GPU with Transformer Engine.

The layers are chosen later than the config, so each default is also right for torch's layers.
"""

from collections.abc import Mapping

from torch.nn.functional import silu

from pgkit.families.settings import OwnLayers
from pgkit.models.layers.engine_versions import FUSIONS, missing_version, require_versions
from pgkit.refusals import SettingsView


def with_engine_defaults(fields: Mapping[str, object], own: OwnLayers) -> dict[str, object]:
    """`fields` are those that the user and the model have set, and they stay as they are."""
    require_versions(name for name in FUSIONS if fields.get(name))
    c = SettingsView(fields)
    if c.transformer_impl not in (None, "transformer_engine"):
        return dict(fields)
    # The fused GELU is the tanh approximation, and the fused quick GELU clamps before the bias.
    is_swiglu = c.activation_func is silu and not (c.num_moe_experts and c.add_bias_linear)
    fits = {
        "moe_grouped_gemm": c.num_moe_experts and not own.needs_torch,
        "moe_permute_fusion": (
            c.num_moe_experts and c.moe_router_dtype != "fp64" and not c.batch_invariant_mode
        ),
        "apply_rope_fusion": not own.own_rotary,  # YaRN and latent attention have set it already
        "bias_activation_fusion": is_swiglu and not c.use_te_activation_func,
    }
    return {name: True for name in fits if fits[name] and not missing_version(name)} | dict(fields)
