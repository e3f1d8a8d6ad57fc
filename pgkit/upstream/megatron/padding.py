"""Parts that Megatron needs and a model lacks, made to have no effect on it."""

import functools
from typing import Any, Self

import torch
from megatron.core.tensor_parallel import VocabParallelEmbedding
from torch import Tensor

from pgkit.arguments import number_spelled
from pgkit.upstream.bindings import Change
from pgkit.upstream.megatron.converted import origin_of
from pgkit.upstream.megatron.language_models import CLASSES, LanguageModel, is_hybrid, of_hybrid
from pgkit.upstream.patches import Scope, patch

# Its exponential is exactly 0. Unlike minus infinity, it does not turn an entropy into NaN.
PADDING_LOGIT = -1e4


class PaddedVocab(int):
    """A `vocab_size` that knows how much of it is real."""

    unpadded: int

    @classmethod
    def of(cls, padded: int, unpadded: int) -> Self:
        size = cls(padded)
        size.unpadded = unpadded
        return size


def real_vocabulary(model: object) -> int | None:
    """How many tokens an unwrapped model has. A plain `vocab_size` may or may not count padding."""
    size = getattr(model, "vocab_size", None)
    if isinstance(size, PaddedVocab):
        return size.unpadded
    origin = origin_of(getattr(model, "config", None))
    if origin and isinstance(size, int):
        return size if number_spelled(origin.config.get("vocab_size", size)) == size else None
    return None


@patch("glue", Scope.ACTIVATE, ".models.gpt:GPTModel.__init__", where_present=of_hybrid("__init__"))
def inert_padding() -> list[Change]:
    """Masks the rows that pad a vocabulary, which Megatron counts as tokens. For a Hugging Face
    config, it also holds absent biases at zero, since Megatron has one switch for all, and gives
    the pad token's lookups no gradient, since Megatron has no `padding_idx`."""
    return [(kind, {"__init__": _with_inert_padding(kind.__init__)}) for kind in CLASSES]


def _with_inert_padding(stock: Any) -> object:
    @functools.wraps(stock)
    def init(self: LanguageModel, *args: object, **kwargs: object) -> None:
        stock(self, *args, **kwargs)
        if isinstance(self.vocab_size, PaddedVocab) and self.post_process:
            hide = functools.partial(_hide_padding, self.vocab_size, self.pg_collection.tp.rank())
            self.output_layer.register_forward_hook(hide)
        absent = getattr(self.config, "absent_biases", ())
        for name, module in self.decoder.named_modules() if absent else ():
            if name.endswith(absent):
                module.bias.requires_grad_(False).zero_()
        described = origin.config if (origin := origin_of(self.config)) else {}
        pad = number_spelled(described.get("pad_token_id", origin and origin.pad_token))
        # transformers gives Nemotron's hybrids no `padding_idx`.
        if pad.is_integer() and hasattr(self, "embedding") and not is_hybrid(self):
            token = int(pad + number_spelled(described["vocab_size"]) * (pad < 0))
            hold = functools.partial(hold_pad_token, token)
            self.embedding.word_embeddings.register_forward_hook(hold)

    return init


def hides_padding(hook: object) -> bool:
    return getattr(hook, "func", None) is _hide_padding


def _hide_padding(
    vocab: PaddedVocab, tp_rank: int, _layer: object, _inputs: object, output: tuple[Tensor, ...]
) -> None:
    logits: torch.Tensor = output[0]
    width = logits.size(-1)
    first = 0 if width == vocab else tp_rank * width
    # Behind autograd's back, which spares a copy of the logits: a softmax gives these no gradient.
    logits.detach()[..., max(vocab.unpadded - first, 0) :] = PADDING_LOGIT


def hold_pad_token(
    token: int,
    layer: VocabParallelEmbedding,
    inputs: tuple[torch.Tensor, ...],
    output: torch.Tensor,
) -> torch.Tensor:
    if not output.requires_grad:
        return output
    is_pad = inputs[0] == token
    if layer.reduce_scatter_embeddings:  # the output is this rank's part of [sequence, batch]
        is_pad = is_pad.T.chunk(layer.tp_group.size())[layer.tp_group.rank()]
    return torch.where(is_pad[..., None], output.detach(), output).contiguous()
