"""Random fused norms, convolutions by patches and ragged attentions, in all three runs.

KTIR_PROGRAMS=2000 pytest test/models/test_random_forms.py
"""

import os
from random import Random

import pytest

from helpers.random_forms import convolution, layer_norm, ragged_attention


@pytest.mark.parametrize("seed", range(int(os.environ.get("KTIR_PROGRAMS") or 60) // 10))
@pytest.mark.parametrize("draw", [layer_norm, convolution, ragged_attention])
def test_random_form(draw, seed, tmp_path):
    case = draw(Random(seed))
    print(case)
    case.check(tmp_path)
