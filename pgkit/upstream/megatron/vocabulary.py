"""A `GPTModel`'s embedding and output layer, as a rollout engine and verl need them."""

from pgkit.errors import ConfigError
from pgkit.protocols import Model
from pgkit.upstream.megatron.padding import hold_pad_token
from pgkit.upstream.megatron.wrappers import chunks_of, unwrap
from pgkit.upstream.patches import Scope, editing


def require_vocabulary(model: Model, size: int, *, tied: bool) -> None:
    """Refuse a model that would lose rows, or its output layer, under a config that says this."""
    for chunk in map(unwrap, chunks_of(model)):
        built_with = getattr(chunk, "vocab_size", size)
        if (own := int(getattr(built_with, "unpadded", built_with))) != size:
            raise ConfigError(
                f"The model has {own} tokens, and its Hugging Face config, which the receiver "
                f"follows, has vocab_size={size}. If all are real, give the config that size. If "
                "the rest are padding, take the model's vocab_size from gpt_model_kwargs."
            )
        if tied and not getattr(chunk, "share_embeddings_and_output_weights", True):
            raise ConfigError(
                "The model has an output layer of its own, and its Hugging Face config ties that "
                "to the embedding, which the receiver would get in its place. Give the config "
                "tie_word_embeddings=False."
            )


@editing("glue", Scope.OBJECT)
def train_pad_token(model: Model) -> None:
    """Lets the pad token's embedding learn in verl's engine, as it does in verl's Megatron
    engine."""
    for chunk in map(unwrap, chunks_of(model)):
        if hasattr(chunk, "embedding"):
            hooks = chunk.get_submodule("embedding.word_embeddings")._forward_hooks
            for key, hook in list(hooks.items()):
                if getattr(hook, "func", None) is hold_pad_token:
                    del hooks[key]
