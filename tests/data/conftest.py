import pytest

from maxtrain.data import loader, order, record_files, shards, text_files


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes a few kilobytes behave as gigabytes do: many blocks, windows and streams."""
    for module in shards, text_files, record_files, order:
        monkeypatch.setattr(module, "BLOCK_BYTES", 256)
    monkeypatch.setattr(order, "_GROUP_BLOCKS", 4)
    monkeypatch.setattr(loader, "_SMALL_DATA_BYTES", 0)
    monkeypatch.setattr(loader, "_ROWS_PER_STREAM", 1)
