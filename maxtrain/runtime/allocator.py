import contextlib


@contextlib.contextmanager
def reusing_memory(chip):
    yield
