"""One row for each weight. Loading, export, reshard plans and memory estimates derive from it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Self

import attrs

from pgkit.families.architecture import Architecture

EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
LM_HEAD = "lm_head.weight"
ROUTER, EXPERT = "mlp.router", "mlp.experts.experts"
QKV = "self_attention.linear_qkv"


class Part(NamedTuple):
    """`length` rows, from `start` on, of the Hugging Face weight `name`."""

    name: str
    length: int
    start: int = 0


def _as_parts(parts: Mapping[str, int] | Iterable[tuple[str, int, int]]) -> tuple[Part, ...]:
    return tuple(Part(*part) for part in (parts.items() if isinstance(parts, Mapping) else parts))


@attrs.frozen
class WeightRow:
    """One of Megatron's weights, unsplit. In a layer, keys and names are relative to the layer.

    Attributes:
        key: Its name in a Megatron checkpoint.
        parts: The rows of Hugging Face weights that it holds, in order, as `(name, length, start)`.
            A dict gives whole weights, and how many rows each has.
        columns: The rest of its shape.
        split: The axis that is cut for TP or, in an expert, for expert TP.
        gated: Whether its two halves are each cut apart.
        per_expert: Whether each expert has one. Its names then have `{expert}` in them.
        stacked_name: Its name where transformers 5 keeps a layer's experts in one tensor.
        transposed: Whether files hold all experts in one tensor, with each one's inputs first and
            its gate and up alternating.
        absent: Megatron has one switch for all biases, so it holds zeros for one that is absent.
        padded: Whether its rows are the vocabulary, which is padded for TP.
        float32: Whether it stays in fp32 in a 16-bit model.
        buffer: Whether no optimizer trains it.
    """

    key: str
    parts: tuple[Part, ...] = attrs.field(converter=_as_parts)
    columns: tuple[int, ...] = ()
    split: int | None = None
    gated: bool = attrs.field(default=False, kw_only=True)
    per_expert: bool = attrs.field(default=False, kw_only=True)
    stacked_name: str | None = attrs.field(default=None, kw_only=True)
    transposed: bool = attrs.field(default=False, kw_only=True)
    absent: bool = attrs.field(default=False, kw_only=True)
    padded: bool = attrs.field(default=False, kw_only=True)
    float32: bool = attrs.field(default=False, kw_only=True)
    buffer: bool = attrs.field(default=False, kw_only=True)

    def shape(self, tp: int = 1) -> tuple[int, ...]:
        rows = sum(part.length for part in self.parts)
        return -(-rows // tp) * tp if self.padded else rows, *self.columns

    def renamed(self, names: Mapping[str, str]) -> Self:
        """The same, with each key of `names` replaced by its value in the Hugging Face names."""
        parts = self.parts
        for old, new in names.items():
            parts = tuple(Part(part.name.replace(old, new), *part[1:]) for part in parts)
        return attrs.evolve(self, parts=parts)


def joined(row: WeightRow, name: str, starts: Mapping[str, int]) -> WeightRow:
    """`row`, where the weights in `starts` lie from those rows on in the one weight `name`."""
    parts = (
        Part(name, part.length, starts[part.name] + part.start) if part.name in starts else part
        for part in row.parts
    )
    return attrs.evolve(row, parts=parts)


def first_rows(model: Architecture) -> list[WeightRow]:
    words = {"model.embed_tokens.weight": model.vocab}
    return [WeightRow(EMBEDDING, words, (model.hidden,), 0, padded=True)]


def last_rows(model: Architecture) -> list[WeightRow]:
    """The final norm and the output layer. A tied one is the embedding again."""
    name = "final_norm" if model.pattern else "final_layernorm"
    norm = WeightRow(f"decoder.{name}.weight", {"model.norm.weight": model.hidden})
    if model.labels:
        score = WeightRow(OUTPUT, {"score.weight": model.labels}, (model.hidden,))
        bias = WeightRow("output_layer.bias", {"score.bias": model.labels})
        return [norm, score, bias] if model.head_bias else [norm, score]
    output = WeightRow(OUTPUT, {LM_HEAD: model.vocab}, (model.hidden,), 0, padded=True)
    return [norm, *(first_rows(model) if model.tied else [output])]


def layer_rows(
    model: Architecture, attention: Iterable[WeightRow], sparse: bool
) -> list[WeightRow]:
    """The rows of `attention`, and then the MLP's, as Llama and Qwen name them."""
    norm = {"post_attention_layernorm.weight": model.hidden}
    return [
        *attention,
        WeightRow("mlp.linear_fc1.layer_norm_weight", norm),
        *(_experts(model) if sparse else _mlp(model, "mlp", "mlp", model.ffn)),
    ]


def attention_rows(model: Architecture) -> Iterator[WeightRow]:
    yield WeightRow(f"{QKV}.layer_norm_weight", {"input_layernorm.weight": model.hidden})
    size, queries = model.head_size, model.heads * model.head_size
    sizes = {"q": queries // model.kv_heads, "k": size, "v": size}
    # Each key-value head lies with its queries.
    parts = [
        Part(f"self_attn.{name}_proj", length, head * length)
        for head in range(model.kv_heads)
        for name, length in sizes.items()
    ]
    yield from _linear(model, WeightRow(QKV, parts, (model.hidden,), 0), model.qkv_bias)
    for x in "qk" if model.qk_norm else "":
        yield WeightRow(
            f"self_attention.{x}_layernorm.weight", {f"self_attn.{x}_norm.weight": size}
        )
    output = {"self_attn.o_proj": model.hidden}
    proj = WeightRow("self_attention.linear_proj", output, (queries,), 1)
    yield from _linear(model, proj, model.proj_bias)


def _experts(model: Architecture) -> Iterator[WeightRow]:
    gate, inputs = "mlp.gate.weight", (model.hidden,)
    yield WeightRow(
        f"{ROUTER}.weight",
        {gate: model.experts},
        inputs,
        stacked_name=gate,
        float32=model.expert_bias,
    )
    if model.expert_bias:
        bias = {"mlp.gate.e_score_correction_bias": model.experts}
        yield WeightRow(f"{ROUTER}.expert_bias", bias, float32=True, buffer=True)
    for row in _mlp(model, EXPERT, "mlp.experts.{expert}", model.expert_ffn):
        stacked = f"mlp.experts.{'gate_up_proj' if row.gated else 'down_proj'}"
        stacked += "" if row.columns else "_bias"
        yield attrs.evolve(row, per_expert=True, stacked_name=stacked)
    if model.shared_ffn:
        name = "mlp.shared_expert" if model.shared_gate else "mlp.shared_experts"
        yield from _mlp(model, "mlp.shared_experts", name, model.shared_ffn)
    if model.shared_gate:
        yield WeightRow(
            "mlp.shared_experts.gate_weight", {"mlp.shared_expert_gate.weight": 1}, inputs
        )


def _mlp(model: Architecture, key: str, name: str, width: int) -> Iterator[WeightRow]:
    both = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
    fc1 = WeightRow(f"{key}.linear_fc1", both, (model.hidden,), 0, gated=True)
    fc2 = WeightRow(f"{key}.linear_fc2", {f"{name}.down_proj": model.hidden}, (width,), 1)
    yield from (*_linear(model, fc1, model.mlp_bias), *_linear(model, fc2, model.mlp_bias))


def _linear(model: Architecture, linear: WeightRow, has_bias: bool) -> Iterator[WeightRow]:
    """A linear's weight, and its bias if Megatron has one."""

    def row(kind: str) -> WeightRow:
        parts = (Part(f"{part.name}.{kind}", *part[1:]) for part in linear.parts)
        return attrs.evolve(linear, key=f"{linear.key}.{kind}", parts=parts)

    yield row("weight")
    if has_bias or model.proj_bias or model.mlp_bias:
        split = None if linear.split else 0
        yield attrs.evolve(row("bias"), columns=(), split=split, absent=not has_bias)
