"""The position in a dataset of latents, as checkpoints store it. All hosts have the same one.

It is a JSON object of:
    version    4
    settings   the keys that decide the order
    sources    one, with its `size` in examples, its `fingerprint`, the `buckets` and their
               `counts`, and a sample of its examples' `marks`
    drawn      for each bucket, how many examples it has given
"""

import collections
import dataclasses
import heapq
from typing import Any

from maxtrain.data.latents.dataset import LatentDataset, digest_of
from maxtrain.data.latents.order import Shuffling
from maxtrain.data.position import ADVICE, OtherData, OtherOrder, Position
from maxtrain.errors import DataError
from maxtrain.runtime import process

_VERSION = 4
_MARKS = 64
_MAX_MEND = 0.25  # Data that lost or gained more than this share of its examples was replaced, not mended.


def identify(dataset: LatentDataset) -> dict[str, Any]:
    counts = collections.Counter(dataset.sizes)
    return {
        "size": len(dataset.sizes),
        "unit": "examples",
        "fingerprint": digest_of(list(dataset.marks)),
        "buckets": [list(bucket) for bucket in dataset.buckets],
        "counts": [counts[bucket] for bucket in dataset.buckets],
        "marks": heapq.nsmallest(_MARKS, set(dataset.marks)),
    }


def start(dataset: LatentDataset, shuffling: Shuffling) -> Position:
    return {
        "version": _VERSION,
        "settings": dataclasses.asdict(shuffling),
        "sources": [identify(dataset)],
        "drawn": [0] * len(dataset.buckets),
    }


def resume(saved: Position, fresh: Position, dataset: LatentDataset, name: str) -> Position:
    """`fresh`, moved on to where `saved` is. Raises `OtherData` if that belongs to other data."""
    if saved.get("version", 0) > _VERSION:
        raise DataError(f"The saved data position has version {saved['version']}; upgrade maxtrain")
    if saved.get("version") != _VERSION:
        raise OtherData("The run was saved with another kind of data.", ADVICE)
    (old,) = saved["sources"]
    (new,) = fresh["sources"]
    drawn = saved["drawn"]
    if old["fingerprint"] != new["fingerprint"]:
        _check_mended(old, new, dataset, name)
        drawn = _in_mended_data(drawn, old, new)

    changes = [
        f"{key}={saved['settings'][key]}, not {wanted}"
        for key, wanted in fresh["settings"].items()
        if saved["settings"][key] != wanted
    ]
    if changes:
        epoch = min(taken // count for taken, count in zip(drawn, new["counts"], strict=True))
        restart = fresh | {"drawn": [epoch * count for count in new["counts"]]}
        raise OtherOrder(f"The run was saved with {', and '.join(changes)}.", restart, epoch)
    return fresh | {"drawn": drawn}


def _check_mended(old: dict[str, Any], new: dict[str, Any], dataset: LatentDataset, name: str) -> None:
    before, now = old["size"], new["size"]
    lost = len(set(old["marks"]).difference(dataset.marks)) / len(old["marks"])
    if lost > _MAX_MEND or abs(now - before) > _MAX_MEND * before:
        raise OtherData(
            f"The run was saved with other data: the examples of {name}, their sizes or their encoders have "
            f"changed (there were {before:,}, and there are {now:,}).",
            ADVICE,
        )
    process.warn(
        f"The data changed, in {name}: it had {before:,} examples, and has {now:,}. That is taken for a few "
        "mended examples; this epoch may repeat or miss some."
    )


def _in_mended_data(drawn: list[int], old: dict[str, Any], new: dict[str, Any]) -> list[int]:
    """Each bucket stays as many epochs along. A new one joins the slowest."""
    before = {
        tuple(bucket): (taken, count)
        for bucket, taken, count in zip(old["buckets"], drawn, old["counts"], strict=True)
    }
    finished = min(taken // count for taken, count in before.values())
    moved = []
    for bucket, count in zip(new["buckets"], new["counts"], strict=True):
        taken, count_before = before.get(tuple(bucket), (finished, 1))
        moved.append(taken * count // count_before)
    return moved
