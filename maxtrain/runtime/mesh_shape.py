"""The size of each mesh axis, from the `ici_*` and `dcn_*` keys. Plain arithmetic, without JAX."""

import math

from ml_collections import FrozenConfigDict

from maxtrain.errors import ConfigError

# Outermost first: the last axes talk the most, so they get the nearest devices.
AXES = ("data", "fsdp", "expert", "context", "tensor", "autoregressive")
_NOT_BUILT = ("pipeline", "sequence", "tensor_sequence")

Sizes = dict[str, int]


def check_mesh_keys(config: FrozenConfigDict) -> None:
    """What can be refused before the devices are known."""
    for network in ("ici", "dcn"):
        fills = [key for key, size in _asked(config, network).items() if size == -1]
        if len(fills) > 1:
            raise ConfigError(
                f"{' and '.join(fills)} are each -1, and only one may fill. Give the other a size."
            )


def mesh_shape(config: FrozenConfigDict, devices: int, slices: int | None) -> tuple[Sizes, Sizes]:
    """Each axis's size within a slice and across slices.

    `slices` is None where devices have no slices, as on CPU: the `dcn_*` keys then say how many to
    pretend, and -1 is 1.
    """
    ici, dcn = _asked(config, "ici"), _asked(config, "dcn")
    if slices is None:
        slices = abs(math.prod(dcn.values()))
        if devices % slices:
            raise _misfit(dcn, f"{devices} devices", config)
    across = _fill(dcn, slices, f"{slices} slices or nodes ({devices} devices in all)", config)
    in_slice = f"{devices // slices} devices" + (
        f" in each of {slices} slices ({devices} in all)" * (slices > 1)
    )
    within = _fill(ici, devices // slices, in_slice, config)
    return (
        {axis: within[f"ici_{axis}_parallelism"] for axis in AXES},
        {axis: across[f"dcn_{axis}_parallelism"] for axis in AXES},
    )


def _asked(config: FrozenConfigDict, network: str) -> Sizes:
    keys = [f"{network}_{axis}_parallelism" for axis in AXES + _NOT_BUILT]
    return {key: config[key] for key in keys}


def _fill(asked: Sizes, count: int, there_are: str, config: FrozenConfigDict) -> Sizes:
    fixed = abs(math.prod(asked.values()))
    sizes = {key: count // fixed if size == -1 else size for key, size in asked.items()}
    if math.prod(sizes.values()) != count:
        raise _misfit(asked, there_are, config)
    for key, size in sizes.items():
        if size != 1 and key[4:].removesuffix("_parallelism") in _NOT_BUILT:
            raise ConfigError(f"{key}=-1 comes to {size} here, but that axis is not supported. It must be 1.")
    return sizes


def _misfit(asked: Sizes, there_are: str, config: FrozenConfigDict) -> ConfigError:
    keys = ", ".join(f"{key}={size}" for key, size in asked.items() if size != 1)
    keys = keys or f"every {next(iter(asked))[:3]}_*_parallelism is 1"
    must = "divide" if -1 in asked.values() else "equal"
    rehearse = "" if config.compile_topology else " To rehearse a larger mesh on CPU, set cpu_devices."
    return ConfigError(
        f"The mesh does not fit: {keys}. The product, {abs(math.prod(asked.values()))}, must {must} "
        f"the {there_are}.{rehearse}"
    )
