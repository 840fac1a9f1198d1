"""Random layers with weights in groups, in each way that ktir can run them.

KTIR_PROGRAMS=2000 pytest test/models/test_random_groups.py
"""

import os
from random import Random

import pytest

from helpers.random_groups import GroupedLayer


@pytest.mark.parametrize("seed", range(int(os.environ.get("KTIR_PROGRAMS") or 60) // 5))
def test_random_grouped_layer(seed, tmp_path):
    layer = GroupedLayer.draw(Random(seed))
    print(layer)
    layer.check(tmp_path)
