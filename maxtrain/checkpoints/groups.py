"""Cuts a set of arrays into groups, for work that must not hold all of them at once."""

from collections.abc import Iterator

from jax import ShapeDtypeStruct

from maxtrain.runtime.memory import bytes_per_device

_GROUP_BYTES = 2**28  # on one device, unless one array alone is larger


def in_groups(shapes: dict[str, ShapeDtypeStruct]) -> Iterator[dict[str, ShapeDtypeStruct]]:
    """The largest come first, while the devices have most room."""
    sizes = {name: bytes_per_device(x) for name, x in shapes.items()}
    group: dict[str, ShapeDtypeStruct] = {}
    used = 0
    for name in sorted(shapes, key=lambda name: -sizes[name]):
        if group and used + sizes[name] > _GROUP_BYTES:
            yield group
            group, used = {}, 0
        group[name] = shapes[name]
        used += sizes[name]
    if group:
        yield group
