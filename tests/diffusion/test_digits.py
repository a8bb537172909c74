import runpy

import pytest
from PIL import Image

from tests.support import ROOT


@pytest.mark.slow
def test_the_example_learns_to_write_the_digit_that_it_is_asked_for(tmp_path):
    pytest.importorskip("sklearn")
    example = runpy.run_path(str(ROOT / "examples" / "digits.py"))
    assert example["main"](tmp_path / "grid.png") >= 95
    assert Image.open(tmp_path / "grid.png").size == (600, 600)
