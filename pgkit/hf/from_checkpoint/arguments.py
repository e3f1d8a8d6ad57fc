"""Hold a config to the arguments that Megatron's script saved. Shapes show none of these."""

from pgkit.arguments import Json
from pgkit.checkpoint.storage.errors import CheckpointError
from pgkit.checkpoint.storage.reader import CheckingReader
from pgkit.errors import ConfigError
from pgkit.families.built import compare
from pgkit.families.settings import read_settings


def require_same_arguments(reader: CheckingReader, config: Json) -> None:
    try:
        args = None if reader.record else reader.read_common().get("args")
    except CheckpointError:  # it may hold the program's own classes, and the weights need none
        return
    if args is None:
        return
    differing = [each for each in compare(args, _implied(config)) if each[1] not in (None, each[2])]
    if differing:
        found = ", ".join(f"{name}={saved!r}" for name, saved, _ in differing)
        wanted = ", ".join(f"{name}={implied!r}" for name, _, implied in differing)
        raise ConfigError(
            f"{reader.folder} was trained with {found}, and the config means {wanted}, so the "
            "export would be another model. Give a config that describes it with --config."
        )


def _implied(config: Json) -> dict[str, object]:
    """By Megatron's names, of which some have changed between releases."""
    settings = read_settings(config)
    shape, epsilon = settings.architecture, settings.model["layernorm_epsilon"]
    implied: dict[str, object] = {"num_attention_heads": shape.heads}
    implied |= dict.fromkeys(("layernorm_epsilon", "norm_epsilon"), epsilon)
    if shape.experts:
        implied["moe_router_topk"] = settings.model["moe_router_topk"]
    if not settings.own_layers.adapt:  # the script's arguments do not describe such layers
        implied |= {name: settings.gpt[name] for name in settings.gpt.keys() & {"rotary_base"}}
        switches = ("rotary_interleaved", "layernorm_zero_centered_gamma", "apply_layernorm_1p")
        implied |= {name: settings.model.get(name, False) for name in switches}
    return implied
