import pytest


@pytest.fixture
def judge():
    """The module that runs transformers. Only tests marked `torch` import it."""
    from tests.huggingface import generate

    return generate
