"""Progress bars that leave nothing in a log."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from maxtrain.runtime import process


def progress_bar(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Only the leader shows it, and only on a terminal. It is erased when it is done."""
    return tqdm(items, leave=False, disable=None if process.is_leader() else True, **options)
