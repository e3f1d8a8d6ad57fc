import pytest

from pgkit import Layout
from tests import models
from tests.reshard.sides import assert_same, resharder, side, weights


@pytest.mark.ranks(4)
def test_smoke():
    for a, b, o in [
        (Layout(4, tp=2), Layout(4, tp=4), {}),
        (Layout(4, pp=2, vpp=2), Layout(tp=2, ranks=[3, 1]), {"tied": True}),
        (Layout(ranks=[0, 1], ep=2), Layout(tp=2, ranks=[2, 3]), models.MOE),
    ]:
        with side(a, seed=1, **o) as s, side(b, seed=2, **o) as t:
            with resharder(s, t, bucket_bytes=4096) as r:
                r.run()
            assert_same(weights(t), weights(s))
