import pytest

from examples import survive_a_lost_rank


@pytest.mark.slow
def test_the_example_survives_and_loses_no_sample(capsys):
    survive_a_lost_rank.main()
    assert "Audit(missing=[], unexpected=[], repeated=[])" in capsys.readouterr().out
