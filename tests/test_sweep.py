"""A seeded sample of the comparison in `sweep.py`."""

import random

import pytest
from sweep import compare_with_jit, generate_cases, list_functions

FUNCTIONS = list_functions()


@pytest.mark.parametrize("seed", range(2))
def test_sampled_public_functions_match_jit(seed, poison):
    names = random.Random(seed).sample(sorted(FUNCTIONS), 8)
    cases = [case for name in names for _, case in generate_cases(name, FUNCTIONS[name])]
    assert cases
    for case in cases:
        compare_with_jit(case)
