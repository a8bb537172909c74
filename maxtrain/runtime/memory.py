"""Refuses a run that cannot fit, before anything is allocated."""

import math
from pathlib import Path
from typing import Any

import jax
import psutil
from jax.sharding import Mesh
from ml_collections import FrozenConfigDict

from maxtrain.errors import ConfigError
from maxtrain.runtime.chip import chip_of

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class OutOfMemory(ConfigError):
    """The run needs more memory than it may have."""


def bytes_per_device(arrays: Any) -> int:
    """Of a tree of arrays or `ShapeDtypeStruct`s, given how they are sharded."""
    return sum(
        math.prod(x.sharding.shard_shape(x.shape) if x.sharding else x.shape) * x.dtype.itemsize
        for x in jax.tree.leaves(arrays)
    )


def readable(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.{0 if size >= 1e7 else 1}f} MB"


def describe_memory(config: FrozenConfigDict, mesh: Mesh, needs: dict[str, int]) -> str:
    """`needs` maps each use to its bytes on one device."""
    copies, limit = _sharing(mesh), _limit(config, mesh)
    parts = ", ".join(f"{use} {readable(size * copies)}" for use, size in needs.items())
    where = "" if _is_cpu(mesh) else " per device"
    allowed = f"; the limit is {readable(limit)}" if limit else ""
    return f"about {readable(sum(needs.values()) * copies)}{where} ({parts}){allowed}"


def fits(config: FrozenConfigDict, mesh: Mesh, needs: dict[str, int]) -> bool:
    limit = _limit(config, mesh)
    return not limit or sum(needs.values()) * _sharing(mesh) <= limit


def check_memory(config: FrozenConfigDict, mesh: Mesh, needs: dict[str, int]) -> None:
    if not fits(config, mesh, needs):
        mend = "Use more devices" if not _is_cpu(mesh) else "On CPU the limit is half of the machine's memory"
        raise OutOfMemory(
            f"Not enough memory: this run needs {describe_memory(config, mesh, needs)}.\n"
            f"{'Use a smaller model' if config.tiny else 'Try tiny=true'}, or lower per_device_batch_size or "
            f"max_target_length. {mend}; memory_limit_gb sets another, and -1 lifts it."
        )


def _is_cpu(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform == "cpu"


def _sharing(mesh: Mesh) -> int:
    """How many devices draw on one memory."""
    return len(mesh.local_devices) if _is_cpu(mesh) else 1


def _limit(config: FrozenConfigDict, mesh: Mesh) -> float | None:
    if config.memory_limit_gb:
        return config.memory_limit_gb * 1e9 if config.memory_limit_gb > 0 else None
    if not chip_of(mesh).present:
        return getattr(mesh.devices.flat[0], "device_memory_bytes_limit", None)
    if not _is_cpu(mesh):
        return (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
    texts = [Path(file).read_text().strip() for file in _CONTAINER_LIMITS if Path(file).exists()]
    return min([psutil.virtual_memory().total, *(int(text) for text in texts if text.isdigit())]) / 2
