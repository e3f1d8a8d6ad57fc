"""How a step's memory grows with the length of one sequence, in every family."""

from pathlib import Path

from megatron.core.models.gpt import GPTModel

from benchmarks._steps import batch_of
from benchmarks.table import Row, print_table
from benchmarks.training import resident_megabytes
from pgkit import Layout, ProcessGroupCollection, training
from pgkit.testing import run_ranks
from pgkit.upstream.megatron.language_models import LanguageModel, hybrid_model
from tests.hf import tiny

SHORT, LONG = 2_000, 20_000
SIZES = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"max_position_embeddings": LONG, "attention_dropout": 0.0}
# What these families need to fit into those sizes.
OWN_SIZES = {
    "deepseek_v3": {"num_key_value_heads": 2},
    "glm4_moe_lite": {"num_key_value_heads": 2},
    "nemotron_h": {"num_hidden_layers": 4, "hybrid_override_pattern": "ME*-"},  # half a layer each
    "phi3": {"hidden_size": 16},
    "qwen2": {"max_window_layers": 1},
    "qwen3_moe": {"mlp_only_layers": [0]},
}


def peak_megabytes(described: dict[str, object], cp: int, tokens: int) -> float:
    with ProcessGroupCollection.create(Layout(cp=cp), timeout=900) as groups:
        config = training.convert_config(described, {"param_dtype": "fp32"}, groups=groups)
        sizes = training.gpt_model_kwargs(described)

        def provide(**stage: object) -> LanguageModel:
            if pattern := described.get("hybrid_override_pattern"):
                spec = training.hybrid_stack_spec(config)
                return hybrid_model(config, spec, str(pattern), **sizes, **stage)
            return GPTModel(config, training.gpt_layer_spec(config), **sizes, **stage)

        groups.rng.seed(1)
        model = training.get_model(provide, groups=groups)
        optimizer = training.get_optimizer(model, {"lr": 1e-4})
        training.train_step(model, optimizer, [batch_of(tiny.VOCAB, 1, 64)])
        Path("/proc/self/clear_refs").write_text("5")
        before = resident_megabytes("VmRSS")
        training.train_step(model, optimizer, [batch_of(tiny.VOCAB, 1, tokens)])
        return resident_megabytes("VmHWM") - before


def growth(name: str, described: dict[str, object], cp: int) -> Row:
    short, long = (
        max(run_ranks(peak_megabytes, cp, described, cp, tokens, timeout=900))
        for tokens in (SHORT, LONG)
    )
    what = f"{name}, CP {cp}: peak memory, {LONG:,} tokens"
    return Row(what, "MB", long, f"{LONG // SHORT} x that of {SHORT:,}", short * LONG / SHORT)


def measure() -> list[Row]:
    models = {
        family: tiny.config_of(family, **SIZES | OWN_SIZES.get(family, {}))
        for family in tiny.ALL | tiny.HYBRIDS
    }
    models["llama with dropout"] = models["llama"] | {"attention_dropout": 0.1}
    return [growth(name, described, cp) for name, described in models.items() for cp in (1, 2)]


if __name__ == "__main__":
    print_table({"memory": measure()})
