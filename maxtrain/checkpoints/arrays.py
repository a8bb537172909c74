"""Reads a checkpoint's arrays straight onto the mesh, whichever way its layers were stacked."""

from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from jax import Array, ShapeDtypeStruct
from jax.sharding import NamedSharding, PartitionSpec

from maxtrain.errors import CheckpointError
from maxtrain.layers.layout import unstacked_names

Shapes = dict[str, ShapeDtypeStruct]


def stored_shapes(folder: epath.Path) -> Shapes:
    try:
        metadata = ocp.PyTreeCheckpointHandler().metadata(folder)
        return {name: ShapeDtypeStruct(x.shape, x.dtype) for name, x in metadata.tree.items()}
    except Exception as error:  # Orbax and TensorStore raise many kinds
        raise _damaged(folder, error) from error


def read_arrays(folder: epath.Path, shapes: Shapes) -> dict[str, Array]:
    """The arrays under their stored names, with the types and shardings of `shapes`."""
    arguments = {name: ocp.ArrayRestoreArgs(dtype=x.dtype, sharding=x.sharding) for name, x in shapes.items()}
    try:
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as reader:
            return reader.restore(folder, args=ocp.args.PyTreeRestore(shapes, restore_args=arguments))
    except Exception as error:
        raise _damaged(folder, error) from error


def restore_arrays(folder: epath.Path, wanted: Shapes) -> dict[str, Array]:
    stored = stored_shapes(folder)
    have, need = _per_layer(stored), _per_layer(wanted)
    _check_match(folder, {name: shape for name, (_, _, shape) in have.items()}, {n: need[n][2] for n in need})
    if stored.keys() == wanted.keys():
        return read_arrays(folder, wanted)

    def placed_like_its_use(name: str) -> ShapeDtypeStruct:
        use: Any = wanted[need[(unstacked_names(name) or [name])[0]][0]]
        spec = (None, *use.sharding.spec)[1 + use.ndim - stored[name].ndim :]
        sharding = NamedSharding(use.sharding.mesh, PartitionSpec(*spec))
        return ShapeDtypeStruct(stored[name].shape, use.dtype, sharding=sharding)

    def restack(arrays: dict[str, Array]) -> dict[str, Array]:
        def layer(name: str) -> Array:
            source, index, _ = have[name]
            return arrays[source] if index is None else arrays[source][index]

        parts = {name: unstacked_names(name) for name in wanted}
        return {
            name: jnp.stack([layer(n) for n in names]) if names else layer(name)
            for name, names in parts.items()
        }

    arrays = read_arrays(folder, {name: placed_like_its_use(name) for name in stored})
    return jax.jit(restack, out_shardings={name: x.sharding for name, x in wanted.items()})(arrays)


def _per_layer(shapes: Shapes) -> dict[str, tuple[str, int | None, tuple[int, ...]]]:
    """For each unstacked name: the array that holds it, its index there, and its shape."""
    places: dict[str, tuple[str, int | None, tuple[int, ...]]] = {}
    for name, x in shapes.items():
        if names := unstacked_names(name):
            places.update({layer: (name, index, x.shape[1:]) for index, layer in enumerate(names)})
        else:
            places[name] = name, None, x.shape
    return places


def _check_match(
    folder: epath.Path, have: dict[str, tuple[int, ...]], need: dict[str, tuple[int, ...]]
) -> None:
    problems = [f"{name} is missing" for name in need if name not in have]
    problems += [f"{name} has no place in the model" for name in have if name not in need]
    problems += [
        f"{name} is {have[name]}, not {need[name]}"
        for name in need
        if have.get(name, need[name]) != need[name]
    ]
    if problems:
        more = f"; and {len(problems) - 4} more" if len(problems) > 4 else ""
        raise CheckpointError(f"{folder} does not fit this config: {'; '.join(problems[:4])}{more}.")


def _damaged(folder: epath.Path, error: Exception) -> CheckpointError:
    cause = str(error).strip().partition("\n")[0].partition(" See full TensorStore")[0][:300]
    return CheckpointError(
        f"Cannot read {folder}: {cause}\n"
        f"If it is damaged, move {folder.parent} away to use the checkpoint before it."
    )
