"""Values that are pickled."""

import collections
import os
import types

import pytest

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.checkpoint import save_checkpoint
from tests.checkpoint.helpers import rows_of


@pytest.mark.newest
@pytest.mark.ranks(1)
def test_what_could_never_be_loaded_is_refused_when_it_is_saved(tmp_path):
    window = {"losses": collections.deque([1.0, 2.0], 5)}
    with ProcessGroupCollection.create(Layout(1)) as groups:
        good = {"model": rows_of(groups, 1), "groups": groups}
        for bad, name in [
            ({"extra": window}, "extra"),
            ({"metadata": window}, "metadata"),
            ({"model": {"recent": window}}, "recent"),
            (
                {"opt_param_scheduler": types.SimpleNamespace(state_dict=lambda: window)},
                "scheduler",
            ),
        ]:
            with pytest.raises(ConfigError, match=rf"{name}.* never loaded.* collections\.deque"):
                save_checkpoint(tmp_path, 1, **good | bad)
    assert not os.listdir(tmp_path)
