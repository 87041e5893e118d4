"""The benchmark's figures for GGUF files that need no GPU."""

import pytest

from tetrad.bench import gguf_files


@pytest.mark.parametrize(("recipe", "ratio"), {"Q4_K_M": 1.17, "Q4_K_S": 1.14, "IQ4_XS": 1.09, "IQ4_NL": 1.03}.items())
def test_a_models_packed_size(recipe, ratio):
    assert gguf_files.size_ratio(recipe) == pytest.approx(ratio, abs=0.005)
