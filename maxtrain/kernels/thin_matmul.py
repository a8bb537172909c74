"""The matmul of a decoding step on CPU: `thin_matmul.cc`, built on first use. Without it, XLA's is used."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib
from jax import Array
from jaxtyping import Float, Int, Num

TYPES = (jnp.bfloat16, jnp.float32, jnp.int8)
MOST_ROWS = 32  # per matrix; with more, repacking it pays
_SOURCE = Path(__file__).with_suffix(".cc")
_TARGET = "maxtrain_thin_matmul"


def thin_matmul(
    rows: Num[Array, "m k"], weights: Num[Array, "*groups n k"], sizes: Int[Array, " groups"]
) -> Float[Array, "m n"]:
    """Each row times its group's matrix, transposed. An empty group's is not read; spare rows give zeros."""
    result = jax.ShapeDtypeStruct((len(rows), weights.shape[-2]), jnp.float32)
    return jax.ffi.ffi_call(_TARGET, result)(rows.astype(weights.dtype), weights, sizes.astype(jnp.int32))


@functools.cache
def obstacle() -> str:
    """Builds and loads the kernel. Returns why that failed, or nothing."""
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-O3", "-march=native", "-ffp-contract=fast"]
    try:
        # The macros name the compiler and the processor's features, since machines may share a home folder.
        macros = _run(*command, "-dM", "-E", "-xc++", os.devnull)
        name = hashlib.sha256(macros + jaxlib.__version__.encode() + _SOURCE.read_bytes()).hexdigest()[:16]
        folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "maxtrain"
        library = folder / f"thin_matmul-{name}.so"
        if not library.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                draft = Path(scratch, library.name)
                _run(*command, "-shared", "-fPIC", "-w", f"-I{jax.ffi.include_dir()}", _SOURCE, "-o", draft)
                draft.replace(library)
        jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(ctypes.CDLL(str(library)).ThinMatmul))
    except subprocess.CalledProcessError as error:
        return f"{command[0]} failed: {error.stderr.decode(errors='replace').strip()[-200:]}"
    except OSError as error:
        return f"{error.strerror}: {error.filename}" if error.filename else str(error)
    return ""


def _run(*command: str | Path) -> bytes:
    return subprocess.run(command, capture_output=True, check=True).stdout
