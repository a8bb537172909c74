"""Our transformers beside diffusers', on the same folders."""

import numpy as np
import pytest

from maxtrain import load_model
from tests.diffusion import pipelines
from tests.diffusion.folders import configure, random_inputs, their_prediction

pytestmark = pytest.mark.torch


@pytest.mark.parametrize(("family", "scan"), [("flux", True), ("wan", False), ("schnell", False)])
def test_a_prediction_is_diffusers(request, tmp_path, family, scan):
    if family == "schnell":
        pipeline, folder = pipelines.flux_pipeline(tmp_path, guidance=False), tmp_path
    else:
        pipeline, folder = request.getfixturevalue(family)
    config = configure(hf_model=folder, scan_layers=scan)
    inputs = random_inputs(config)
    expected = their_prediction(pipeline.transformer, inputs)
    np.testing.assert_allclose(load_model(config)(**inputs), expected, atol=5e-4)
