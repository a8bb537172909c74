"""The data position, as checkpoints store it. Every version of this format must stay readable.

Version 1 is a JSON object of:
    version    1
    settings   the keys that decide the order
    sources    for each: its `fingerprint`, `weight` and `size` in bytes
    count      how many streams the data is cut into
    batches    how many batches have been drawn
    streams    for each stream's index: `cursors`, an `order.Cursor` for each source, and `used`, the
               targets already taken from the document after them
"""

from collections.abc import Sequence
from typing import Any

from absl import logging
from ml_collections import FrozenConfigDict

from maxtrain.data.order import Cursor
from maxtrain.data.sources import Source
from maxtrain.errors import DataError

Position = dict[str, Any]

_VERSION = 1
_SETTINGS = ("data_shuffle_seed", "enable_data_shuffling")
_MAX_MEND = 0.25  # A source whose size changed by more than this share was replaced, not mended.
_ADVICE = "Restore that to resume, or start a new run_name; load_parameters_path keeps the weights."


def start(config: FrozenConfigDict, sources: Sequence[tuple[Source, float]], count: int) -> Position:
    """The position before the first batch."""
    return {
        "version": _VERSION,
        "settings": {key: config[key] for key in _SETTINGS},
        "sources": [
            {"fingerprint": s.fingerprint(), "weight": weight, "size": s.size} for s, weight in sources
        ],
        "count": count,
        "batches": 0,
        "streams": {},
    }


def resume(saved: Position, fresh: Position, data_streams: int) -> Position:
    """`saved`, once it is known to belong to the data that `fresh` starts."""
    if saved.get("version") != _VERSION:
        raise DataError(f"The saved data position has version {saved.get('version')}; upgrade maxtrain")
    settings = {**saved["settings"], "data_streams": saved["count"]}
    for key, wanted in {**fresh["settings"], "data_streams": data_streams or saved["count"]}.items():
        if settings[key] != wanted:
            raise DataError(f"The run was saved with {key}={settings[key]}, not {wanted}. {_ADVICE}")
    if len(saved["sources"]) != len(fresh["sources"]):
        raise DataError(f"The run was saved with other data. {_ADVICE}")
    for old, new in zip(saved["sources"], fresh["sources"], strict=True):
        change = new["size"] - old["size"]
        if old["fingerprint"] != new["fingerprint"] or abs(change) > _MAX_MEND * old["size"]:
            raise DataError(f"The run was saved with other data: its files have changed. {_ADVICE}")
        if old["weight"] != new["weight"]:
            raise DataError(
                f"The run was saved with a weight of {old['weight']}, not {new['weight']}. {_ADVICE}"
            )
        if change:
            logging.warning(
                "The data changed by %+d bytes; this epoch may repeat or miss some documents.", change
            )
    return {**saved, "sources": fresh["sources"]}


def read_stream(position: Position, index: int) -> tuple[list[Cursor], int]:
    if not position["batches"]:
        return [Cursor() for _ in position["sources"]], 0
    if (state := position["streams"].get(str(index))) is None:
        raise DataError(f"The saved data position lacks stream {index}: it must merge those of all hosts")
    return [Cursor(**cursor) for cursor in state["cursors"]], state["used"]


def write_stream(cursors: Sequence[Cursor], used: int) -> dict[str, Any]:
    return {
        "cursors": [{**cursor._asdict(), "offsets": list(cursor.offsets)} for cursor in cursors],
        "used": used,
    }


def merge_positions(positions: Sequence[Position]) -> Position:
    """Joins the positions of all hosts after one batch. Any division of the rows resumes from the result."""
    if len({position["batches"] for position in positions}) != 1:
        raise ValueError("The hosts' data positions are from different batches")
    streams = {index: state for position in positions for index, state in position["streams"].items()}
    return {**positions[0], "streams": streams}
