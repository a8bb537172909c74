from typing import Any, NamedTuple

import pytest

from tests.diffusion import pipelines


class Saved(NamedTuple):
    pipeline: Any
    folder: Any


@pytest.fixture(scope="session")
def flux(tmp_path_factory):
    """Leave the pipeline and its folder as they are: other tests share them."""
    folder = tmp_path_factory.mktemp("flux")
    return Saved(pipelines.flux_pipeline(folder), folder)


@pytest.fixture(scope="session")
def wan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wan")
    return Saved(pipelines.wan_pipeline(folder), folder)
