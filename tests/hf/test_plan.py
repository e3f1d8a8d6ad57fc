from hypothesis import given, settings
from hypothesis import strategies as st

from pgkit.families.fields import read_architecture
from pgkit.families.weights import weights_of
from pgkit.hf.gathering import batches
from tests.hf import tiny

WEIGHTS = weights_of(read_architecture(tiny.config_of("qwen3_moe")))


@settings(max_examples=50)
@given(st.integers(0, 20_000))
def test_buckets_are_bounded_full_and_in_order(most):
    buckets = batches(WEIGHTS, most)
    sizes = [sum(weight.numel for weight in bucket) for bucket in buckets]
    assert [weight for bucket in buckets for weight in bucket] == WEIGHTS
    assert all(size <= most or len(b) == 1 for size, b in zip(sizes, buckets, strict=True))
    assert all(size + b[0].numel > most for size, b in zip(sizes, buckets[1:], strict=False))
