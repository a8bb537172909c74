"""Hands batches to the devices, and has all processes meet the data's end, or its damage, together."""

from collections.abc import Iterator

import numpy as np

from maxtrain.data.packing import FIELDS
from maxtrain.errors import DataError
from maxtrain.runtime import process
from maxtrain.training.batches import Batch, BatchLayout


def feed(local_batches: Iterator[dict[str, np.ndarray]], layout: BatchLayout) -> Iterator[tuple[Batch, int]]:
    """Global batches until one is all padding, each with the number of documents that begin in it."""
    rows = layout.local_rows
    padding = dict.fromkeys(FIELDS, np.zeros((len(rows), layout.shape[2]), np.int32))
    while True:
        local, problem = padding, ""
        try:
            local = next(local_batches, padding)
        except DataError as error:
            problem = str(error)
        documents = local["documents"].tolist() if "documents" in local else []
        reports = process.gather([problem, bool(local["segment_ids"].any()), rows.start, documents])
        if problems := [problem for problem, *_ in reports if problem]:
            raise DataError(problems[0])
        # Processes that hold the same rows report the same documents.
        begun = {row: count for _, _, start, counts in reports for row, count in enumerate(counts, start)}
        if not any(has_tokens for _, has_tokens, *_ in reports) and not any(begun.values()):
            return
        yield layout.to_devices(local), sum(begun.values())
