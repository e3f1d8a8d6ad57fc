"""`pytest --replace-mpu`."""

import pytest


@pytest.mark.slow
def test_pytests_flag_holds_in_conftest_in_tests_and_in_their_ranks(pytester):
    pytester.makeconftest("import torch; assert torch.cuda.is_available()")
    pytester.makepyfile("""
        import pytest, torch
        from megatron.core.parallel_state import initialize_model_parallel
        import pgkit

        def test_here():
            assert torch.ones(1).cuda().item() == 1

        @pytest.mark.ranks(2)
        def test_on_ranks():
            initialize_model_parallel(2)
            assert pgkit.resolve_group("tp").group_name.startswith("pgkit.")
    """)
    pytester.runpytest_subprocess("--replace-mpu").assert_outcomes(passed=2)
