"""One row for each weight. Loading, export, reshard plans and memory estimates derive from it."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

import attrs

from pgkit._core.families.architecture import Architecture

EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
LM_HEAD = "lm_head.weight"


@attrs.frozen
class WeightRow:
    """One of Megatron's weights, unsplit. In a layer, keys and names are relative to the layer.

    Attributes:
        parts: The Hugging Face weights whose rows it holds, in order, and how many each has.
        columns: The rest of its shape.
        split: The axis that is cut for TP or, in an expert, for expert TP.
        fusion: `"gated"` parts are each cut apart. `"by_kv_head"` parts are interleaved, so that
            each key-value head lies with its queries.
        per_expert: Whether each expert has one. Its names then have `{expert}` in them.
        stacked_name: Its name where transformers 5 keeps a layer's experts in one tensor.
        absent: Megatron has one switch for all biases, so it holds zeros for one that is absent.
        padded: Whether its rows are the vocabulary, which is padded for TP.
    """

    key: str
    parts: Mapping[str, int]
    columns: tuple[int, ...] = ()
    split: int | None = None
    fusion: Literal["none", "gated", "by_kv_head"] = "none"
    per_expert: bool = False
    stacked_name: str | None = None
    absent: bool = False
    padded: bool = False

    def shape(self, tp: int = 1) -> tuple[int, ...]:
        rows = sum(self.parts.values())
        return -(-rows // tp) * tp if self.padded else rows, *self.columns


Rows = Callable[[Architecture], list[WeightRow]]


def ends(model: Architecture) -> tuple[WeightRow, WeightRow, WeightRow]:
    """The embedding, the final norm and the output layer. A tied one is the embedding again."""
    table = functools.partial(WeightRow, columns=(model.hidden,), split=0, padded=True)
    embedding = table(EMBEDDING, {"model.embed_tokens.weight": model.vocab})
    norm = WeightRow("decoder.final_layernorm.weight", {"model.norm.weight": model.hidden})
    return embedding, norm, embedding if model.tied else table(OUTPUT, {LM_HEAD: model.vocab})


def attention(model: Architecture) -> list[WeightRow]:
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    parts = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    qkv = WeightRow("self_attention.linear_qkv", parts, (model.hidden,), 0, "by_kv_head")
    proj = WeightRow(
        "self_attention.linear_proj", {"self_attn.o_proj": model.hidden}, (queries,), 1
    )
    head_norms = [
        WeightRow(
            f"self_attention.{x}_layernorm.weight", {f"self_attn.{x}_norm.weight": model.head_size}
        )
        for x in ("qk" if model.qk_norm else "")
    ]
    return [
        WeightRow(f"{qkv.key}.layer_norm_weight", {"input_layernorm.weight": model.hidden}),
        *_linear(model, qkv, model.qkv_bias),
        *head_norms,
        *_linear(model, proj, model.proj_bias),
        WeightRow(
            "mlp.linear_fc1.layer_norm_weight", {"post_attention_layernorm.weight": model.hidden}
        ),
    ]


def gated_mlp(model: Architecture) -> list[WeightRow]:
    return _mlp(model, "mlp", model.ffn, *(f"mlp.{name}_proj" for name in ("gate", "up", "down")))


def routed_experts(
    model: Architecture,
    block: str = "mlp",
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> list[WeightRow]:
    gate = {f"{block}.gate.weight": model.experts}
    rows = [WeightRow("mlp.router.weight", gate, (model.hidden,), stacked_name="mlp.gate.weight")]
    of_expert = (f"{block}.experts.{{expert}}.{name}" for name in names)
    for row in _mlp(model, "mlp.experts.experts", model.expert_ffn, *of_expert):
        stacked = f"mlp.experts.{'gate_up_proj' if row.fusion == 'gated' else 'down_proj'}"
        rows.append(attrs.evolve(row, per_expert=True, stacked_name=stacked))
    return rows


def _mlp(
    model: Architecture, key: str, width: int, gate: str, up: str, down: str
) -> list[WeightRow]:
    fc1 = WeightRow(f"{key}.linear_fc1", {gate: width, up: width}, (model.hidden,), 0, "gated")
    fc2 = WeightRow(f"{key}.linear_fc2", {down: model.hidden}, (width,), 1)
    return [*_linear(model, fc1, model.mlp_bias), *_linear(model, fc2, model.mlp_bias)]


def _linear(model: Architecture, linear: WeightRow, has_bias: bool) -> Iterator[WeightRow]:
    """A linear's weight, and its bias if Megatron has one."""

    def row(kind: str) -> WeightRow:
        parts = {f"{name}.{kind}": rows for name, rows in linear.parts.items()}
        return attrs.evolve(linear, key=f"{linear.key}.{kind}", parts=parts)

    yield row("weight")
    if has_bias or model.proj_bias or model.mlp_bias:
        split = None if linear.split else 0
        yield attrs.evolve(row("bias"), columns=(), split=split, absent=not has_bias)
