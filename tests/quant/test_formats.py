import ml_dtypes
import numpy as np
import pytest

from maxtrain.errors import ConfigError
from maxtrain.quant import cast
from maxtrain.quant.formats import check_chip
from maxtrain.runtime.chip import Chip

LARGEST = {"float8_e4m3fn": 448, "float8_e4m3fnuz": 240, "float8_e5m2": 57344, "float8_e5m2fnuz": 57344}


@pytest.mark.parametrize("name", LARGEST)
def test_casts_match_ml_dtypes_at_every_value_and_every_tie_and_saturate(name):
    dtype = getattr(ml_dtypes, name)
    values = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    values = np.unique(values[np.isfinite(values)])
    ties = (values[1:] + values[:-1]) / 2
    x = np.concatenate([values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    assert np.asarray(cast(x, dtype)).tobytes() == x.astype(dtype).tobytes()

    beyond = np.array([1.1 * LARGEST[name], 1e30, np.inf, -1e30, np.nan], np.float32)
    expected = np.array([1, 1, 1, -1, np.nan]) * LARGEST[name]
    np.testing.assert_array_equal(np.asarray(cast(beyond, dtype), np.float32), expected)


@pytest.mark.parametrize(
    ("chip", "right", "wrong"),
    [
        (Chip("cuda", "H100", "9.0"), "fp8", "nanoo_fp8"),
        (Chip("rocm", "MI300X", "gfx942"), "nanoo_fp8", "fp8"),
        (Chip("rocm", "MI355X", "gfx950"), "fp8", "nanoo_fp8"),
    ],
)
def test_the_wrong_format_for_a_chip_is_refused_with_the_right_one(chip, right, wrong):
    assert check_chip(right, chip) == "native"
    with pytest.raises(ConfigError, match=f"{chip.kind}: use quantization={right}"):
        check_chip(wrong, chip)
