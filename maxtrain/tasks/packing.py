"""Packs continuations into rows. Those with the same inputs, such as a question's letters, share them."""

import bisect
import collections
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from maxtrain.tasks.requests import Continuation

NO_OWNER = -1


@dataclass
class Segment:
    """Inputs that the model sees apart from all others, and the continuations that are scored on them."""

    inputs: tuple[int, ...]
    targets: dict[int, tuple[int, ...]] = field(default_factory=dict)  # by the continuation's index
    target_count: int = 0

    @property
    def size(self) -> int:
        """A row has as many places for targets as for inputs. A segment takes the same ones of both."""
        return max(len(self.inputs), self.target_count)


Row = list[Segment]


def segments_of(continuations: Sequence[Continuation]) -> list[Segment]:
    """No segment is larger than the longest inputs."""
    longest = max(len(continuation.inputs) for continuation in continuations)
    by_inputs: dict[tuple[int, ...], list[Segment]] = collections.defaultdict(list)
    for index, (inputs, targets) in enumerate(continuations):
        segments = by_inputs[inputs]
        if not segments or segments[-1].target_count + len(targets) > longest:
            segments.append(Segment(inputs))
        segments[-1].targets[index] = targets
        segments[-1].target_count += len(targets)
    return [segment for segments in by_inputs.values() for segment in segments]


def pack(segments: Sequence[Segment], length: int) -> list[Row]:
    """Puts each segment, from the largest down, into the fullest row that has room for it."""
    rows: list[Row] = []
    rooms: list[tuple[int, int]] = []  # each row's free places and its index, sorted
    for segment in sorted(segments, key=lambda segment: -segment.size):
        found = bisect.bisect_left(rooms, (segment.size, 0))
        if found < len(rooms):
            room, index = rooms.pop(found)
        else:
            room, index = length, len(rows)
            rows.append([])
        rows[index].append(segment)
        bisect.insort(rooms, (room - segment.size, index))
    return rows


def to_arrays(rows: Sequence[Row], shape: tuple[int, int]) -> dict[str, np.ndarray]:
    """Rows that are missing from `shape` are padding.

    `inputs`, `positions` and `segment_ids` are the model's. Each of `targets` is predicted at the position
    in its row that `sources` gives, and belongs to the continuation that `owners` gives.
    """
    names = "inputs", "positions", "segment_ids", "targets", "sources"
    arrays = {name: np.zeros(shape, np.int32) for name in names}
    arrays["owners"] = np.full(shape, NO_OWNER, np.int32)
    for number, row in enumerate(rows):
        input_end = 0
        target_end = 0
        for segment_id, segment in enumerate(row, 1):
            places = number, slice(input_end, input_end + len(segment.inputs))
            input_end += len(segment.inputs)
            arrays["inputs"][places] = segment.inputs
            arrays["positions"][places] = np.arange(len(segment.inputs))
            arrays["segment_ids"][places] = segment_id
            for owner, targets in segment.targets.items():
                places = number, slice(target_end, target_end + len(targets))
                target_end += len(targets)
                arrays["targets"][places] = targets
                arrays["sources"][places] = np.arange(input_end - len(targets), input_end)
                arrays["owners"][places] = owner
    return arrays
