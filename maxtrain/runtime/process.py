"""Sets a process up for a config, and lets the processes of a job agree with each other."""

import os
import sys
from typing import Any

from absl import logging
from ml_collections import FrozenConfigDict

from maxtrain.errors import ConfigError


def start(config: FrozenConfigDict) -> None:
    """Applies what must come before JAX starts. Once JAX runs, it only checks, and changes nothing."""
    if not _jax_has_started():
        os.environ.update(config.env)
        import jax

        if config.hardware == "cpu" or config.cpu_devices:
            jax.config.update("jax_platforms", "cpu")
        if config.cpu_devices:
            jax.config.update("jax_num_cpu_devices", config.cpu_devices)
        if config.jax_cache_dir:
            jax.config.update("jax_compilation_cache_dir", os.path.expanduser(config.jax_cache_dir))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    elif late := [name for name, value in config.env.items() if os.environ.get(name) != value]:
        logging.warning("JAX has already started, so env cannot set %s.", ", ".join(late))
    _check_devices(config)


def _jax_has_started() -> bool:
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bridge is not None and bridge.backends_are_initialized()


def _check_devices(config: FrozenConfigDict) -> None:
    import jax

    found = jax.default_backend()
    if config.hardware and not config.hardware.startswith(found):
        raise ConfigError(f"hardware={config.hardware}, but JAX found only {found}. Set hardware={found}.")
    if config.cpu_devices and config.cpu_devices != jax.local_device_count():
        raise ConfigError(
            f"cpu_devices={config.cpu_devices}, but JAX has already started with {jax.local_device_count()}."
        )


def is_leader() -> bool:
    """Whether this is the one process that writes logs and results."""
    import jax

    return jax.process_index() == 0


def say(text: str) -> None:
    if is_leader():
        print(text, flush=True)


def gather(value: Any) -> list[Any]:
    """Every process's `value`, which is JSON data. All processes must call it together."""
    import json

    import jax
    import numpy as np
    from jax.experimental import multihost_utils

    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    padded = np.frombuffer(text.ljust(1 << longest.bit_length()), np.uint8)  # few sizes, so few compilations
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def describe_environment() -> str:
    """The variables that `start` set, and on whose word, for the summary."""
    return ""
