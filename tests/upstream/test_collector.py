import gc

import pytest

from pgkit.upstream.collector import one_collection


def collections():
    return [generation["collections"] for generation in gc.get_stats()]


def test_a_growing_heap_is_searched_once():
    with one_collection():
        young, middle, old = collections()
        with one_collection():
            kept = [[] for _ in range(100_000)]
        assert collections() == [young, middle, old]
    assert collections() == [young, middle, old + 1]
    assert gc.isenabled()
    del kept


def test_a_failed_import_leaves_the_collector_on():
    with pytest.raises(ImportError), one_collection():
        raise ImportError
    assert gc.isenabled()
