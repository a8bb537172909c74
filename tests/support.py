"""Shortcuts that many tests share."""

import json
import os
import subprocess
import sys
from pathlib import Path

from maxtrain import pyconfig

ROOT = Path(__file__).parent.parent


def tiny(**keys):
    return pyconfig.initialize(["test", "base.yml"], **{"tiny": True, **keys})


def command_line(name, *arguments, **keys):
    keys = (
        {"jax_cache_dir": os.environ["JAX_COMPILATION_CACHE_DIR"], **keys}
        if "base.yml" in arguments
        else keys
    )
    return [
        sys.executable,
        "-m",
        f"maxtrain.{name}",
        *map(str, arguments),
        *(f"{k}={v}" for k, v in keys.items()),
    ]


def command(name, *arguments, check=True, **keys):
    """Runs `python -m maxtrain.<name> arguments key=value ...` as a user would."""
    done = subprocess.run(command_line(name, *arguments, **keys), capture_output=True, text=True, cwd=ROOT)
    assert not check or done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done


def read_metrics(run_folder):
    return [json.loads(line) for line in Path(run_folder, "metrics.jsonl").read_text().splitlines()]
