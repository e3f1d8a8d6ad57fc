"""A value or classification head in place of the language model's."""

from collections.abc import Mapping

import torch

from pgkit.arguments import Json
from pgkit.errors import ConfigError
from pgkit.families.architecture import Architecture
from pgkit.families.fields import HEADS, head_class, read_architecture
from pgkit.families.reads import Fields
from pgkit.hf.lora import LoraRequest
from pgkit.models.heads import ScoreHead
from pgkit.rng.seeds import derive_seed
from pgkit.upstream.megatron.language_models import LanguageModel

BY_SEQUENCE, BY_TOKEN = HEADS


def with_head(config: Json, head: object, lora: LoraRequest | None) -> Json:
    """The config of the model that has the head which is asked for, or which the adapter has."""
    if head not in (None, "value"):
        raise ConfigError(f"{head=} is unknown. Give 'value', or None for the model's own.")
    saved, model = lora and lora.head, read_architecture(config)
    labels = saved.shape[0] if saved else model.labels or int(head == "value")
    if head and labels > 1:
        raise ConfigError(
            f"head='value' gives one value, and this head has {labels}. Leave it out."
        )
    task = lora.config["task_type"] if lora else None
    if task in ("SEQ_CLS", "TOKEN_CLS") and not labels:
        raise ConfigError(f"lora.task_type={task!r} needs a head. Pass head='value'.")
    if labels == model.labels:
        return config
    names = [f"LABEL_{number}" for number in range(labels)]
    return config | {
        "architectures": [BY_SEQUENCE if task == "SEQ_CLS" else BY_TOKEN],
        "id2label": {str(number): name for number, name in enumerate(names)},
        "label2id": {name: number for number, name in enumerate(names)},
        "classifier_dropout": config.get("classifier_dropout") or 0.0,
    }


def install_head(
    chunk: LanguageModel, model: Architecture, config: Mapping[str, object], seed: int
) -> None:
    """It starts as in transformers, and from one seed alike under every layout."""
    fields, by_token = Fields(config), head_class(config) == BY_TOKEN
    usual = fields.number("hidden_dropout", 0.1, zero=True)
    dropout = fields.number("classifier_dropout", usual, zero=True) if by_token else 0.0
    chunk.output_layer = head = ScoreHead(
        chunk, model.labels, bias=model.head_bias, dropout=dropout
    )
    generator = torch.Generator().manual_seed(derive_seed(seed, "head"))
    torch.nn.init.normal_(head.weight, std=chunk.config.init_method_std, generator=generator)
    if model.head_bias:
        torch.nn.init.zeros_(head.bias)
