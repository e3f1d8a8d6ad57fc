"""What a model family computes that Megatron has no setting for. It needs no torch."""

import attrs


@attrs.frozen
class LongRope:
    """A sequence of more than `context` tokens takes the `long` divisors of the frequencies."""

    base: float
    short: tuple[float, ...]
    long: tuple[float, ...]
    context: int
    scale: float


@attrs.frozen(kw_only=True)
class Additions:
    """With all at their defaults, Megatron's own layers are the family's.

    Attributes:
        zero_centered_norms: Whether a norm multiplies by one more than its weight.
        post_norms: Whether the outputs of attention and of the MLP are normalised too.
        wide_qk_norm: Whether queries and keys are normalised over all heads together.
        embedding_scale: What the first layer's input is multiplied by.
        window_rotary_base: The base in layers that have a window. They are never scaled.
        latent_epsilon: That of latent attention's inner norms, where it is not the model's.
        router_normalizes: Whether a sigmoid router's weights add up to 1. It is set only where
            Megatron would weigh the experts, or choose their groups, in another way.
        delta_net: Whether the layers in `linear_attention_freq` have a gated delta net.
    """

    zero_centered_norms: bool = False
    post_norms: bool = False
    wide_qk_norm: bool = False
    embedding_scale: float = 1.0
    window_rotary_base: float | None = None
    latent_epsilon: float | None = None
    long_rope: LongRope | None = None
    router_normalizes: bool | None = None
    delta_net: bool = False

    def __bool__(self) -> bool:
        return self != Additions()
