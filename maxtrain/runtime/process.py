"""Sets a process up for a config, and lets the processes of a job agree with each other."""

import json
import os
import re
import signal
import sys
import threading
from importlib.util import find_spec
from typing import Any

from absl import logging
from ml_collections import FrozenConfigDict

from maxtrain.errors import ConfigError
from maxtrain.runtime import environment
from maxtrain.runtime.accelerators import find_accelerators
from maxtrain.runtime.cluster import Job, find_job

_DEFAULT_CACHE = "~/jax_cache"  # as in base.yml
_GRACE_SECONDS = 10
_FIRST_ROUND_BYTES = 512
_settings: list[environment.Setting] = []


def start(config: FrozenConfigDict, *, compile_only: bool = False) -> None:
    """Applies what must come before JAX starts. Once JAX runs, it only checks, and changes nothing.

    With `compile_only`, the process stays on its CPU and joins no job, whatever hardware the config is for.
    """
    env = {**os.environ, **config.env}
    on_cpu = compile_only or config.hardware == "cpu" or bool(config.cpu_devices)
    accelerators = [] if on_cpu or env.get("JAX_PLATFORMS") == "cpu" else find_accelerators()
    job = None if compile_only else find_job(env, accelerators)
    if config.skip_jax_distributed_system and job and job.processes:
        raise ConfigError(
            f"skip_jax_distributed_system=true, but this job has {job.processes} processes, "
            "and each would train alone. Leave the key out."
        )
    if not _jax_has_started():
        _set_environment(config, environment.kinds_of(accelerators, config.cpu_devices))
        _configure_jax(config, on_cpu)
        if job and not config.skip_jax_distributed_system:
            _join(config, job)
    else:
        asked = environment.variables(environment.resolve(config.env, os.environ, ()))
        if late := [name for name in config.env if os.environ.get(name, "") != asked.get(name, "")]:
            logging.warning("JAX has already started, so env cannot set %s.", ", ".join(late))
    _check_devices(config, "" if compile_only else config.hardware, job)


def _jax_has_started() -> bool:
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bridge is not None and bridge.backends_are_initialized()


def _set_environment(config: FrozenConfigDict, kinds: set[str]) -> None:
    _settings[:] = environment.resolve(config.env, os.environ, kinds)
    # Our own JAX options go through `jax.config` alone, so that child processes do not inherit them.
    os.environ.update(environment.variables([s for s in _settings if not _is_our_jax_option(s)]))
    if any(setting.source == environment.RAISED for setting in _settings):
        logging.warning(
            "The shell's xla_gpu_autotune_level=0 gives NaN in fp8 experts, so it is raised to 4. "
            "To keep it, set it under env in the config."
        )


def _is_our_jax_option(setting: environment.Setting) -> bool:
    return setting.source == environment.DEFAULT and setting.variable.startswith("JAX_")


def _configure_jax(config: FrozenConfigDict, on_cpu: bool) -> None:
    was_imported = "jax" in sys.modules
    import jax

    for setting in _settings:
        name, text, _ = setting
        # JAX reads its variables on import.
        if name.lower() in jax.config.values and (was_imported or _is_our_jax_option(setting)):
            kind = type(jax.config.values[name.lower()])
            value: Any = text.lower() in ("1", "true", "t", "yes", "y", "on") if kind is bool else text
            jax.config.update(name.lower(), kind(value) if kind in (int, float) else value)
    # JAX names its platforms if it sees a TPU. If not, libtpu's search for one only prints errors.
    undecided = not (config.hardware or jax.config.values["jax_platforms"])
    if on_cpu or (undecided and find_spec("libtpu") and not find_spec("jax_plugins")):
        jax.config.update("jax_platforms", "cpu")
    if config.cpu_devices:
        jax.config.update("jax_num_cpu_devices", config.cpu_devices)
    if config.jax_cache_dir != _DEFAULT_CACHE or not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", os.path.expanduser(config.jax_cache_dir) or None)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _join(config: FrozenConfigDict, job: Job) -> None:
    import jax

    if jax.distributed.is_initialized():
        return
    timeout = config.jax_distributed_initialization_timeout
    who = f"Process {job.rank} of {job.processes}" if job.processes else "This TPU worker"
    where = job.coordinator or "the first node"
    # JAX aborts at the timeout, with a message that names neither the address nor the key.
    slow = f"{who} is still waiting for the others at {where}. It gives up after {timeout} s."
    reminder = threading.Timer(timeout / 4, logging.warning, ["%s", slow])
    reminder.daemon = True
    reminder.start()
    is_local = re.fullmatch(r"(localhost|127\.0\.0\.1|\[::1\]):\d+", where)
    try:
        jax.distributed.initialize(
            job.coordinator,
            job.processes,
            job.rank,
            None if "JAX_LOCAL_DEVICE_IDS" in os.environ else job.gpus,
            job.detection,
            initialization_timeout=timeout,
            heartbeat_timeout_seconds=config.jax_distributed_heartbeat_timeout,
            coordinator_bind_address=where if is_local else None,  # otherwise it listens on every interface
        )
    except (RuntimeError, ValueError) as error:
        raise ConfigError(f"{who} could not join its job at {where}: {_first_line(error)}") from error
    finally:
        reminder.cancel()
    if threading.current_thread() is threading.main_thread():
        # JAX takes SIGTERM for itself, and then nothing would end a process outside the training loop.
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)


def _check_devices(config: FrozenConfigDict, hardware: str, job: Job | None) -> None:
    import jax

    try:
        found = jax.default_backend()
    except RuntimeError as error:
        raise ConfigError(f"JAX cannot start: {_first_line(error)}") from error
    if hardware and not hardware.startswith(found):
        extra = "tpu" if hardware == "tpu" else "cuda or rocm"
        raise ConfigError(
            f"hardware={hardware}, but JAX found only {found}. "
            f"Set hardware={found}, or install maxtrain with the {extra} extra."
        )
    if config.cpu_devices and config.cpu_devices != jax.local_device_count():
        raise ConfigError(
            f"cpu_devices={config.cpu_devices}, but JAX has already started with {jax.local_device_count()}."
        )
    if job and job.processes and job.processes != jax.process_count():
        raise ConfigError(
            f"This job has {job.processes} processes, but JAX has started with {jax.process_count()}. "
            "Call maxtrain, or jax.distributed.initialize, before anything else uses JAX."
        )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def describe_environment() -> str:
    """The variables that `start` set, and on whose word, for the summary."""
    return environment.describe(_settings)


def in_job() -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and jax.distributed.is_initialized()


def exit_soon(status: int) -> None:
    """For a process that has failed. On exit JAX waits for the whole job, which may be waiting for it."""
    if in_job():
        timer = threading.Timer(_GRACE_SECONDS, os._exit, [status])
        timer.daemon = True
        timer.start()


def is_leader() -> bool:
    """Whether this is the one process that writes logs and results."""
    import jax

    return jax.process_index() == 0


def say(text: str) -> None:
    if is_leader():
        print(text, flush=True)


def gather(value: Any) -> list[Any]:
    """Every process's `value`, which is JSON data. All processes must call it together."""
    import jax
    import numpy as np
    from jax.experimental import multihost_utils

    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    message, size = len(text).to_bytes(8) + text, _FIRST_ROUND_BYTES
    while True:  # twice only if a message does not fit
        rows = multihost_utils.process_allgather(np.frombuffer(message[:size].ljust(size), np.uint8))
        longest = 8 + max(int.from_bytes(row[:8].tobytes()) for row in rows)
        if longest <= size:
            return [json.loads(row[8:].tobytes()) for row in rows]
        size = 1 << longest.bit_length()  # few sizes, so few compilations
