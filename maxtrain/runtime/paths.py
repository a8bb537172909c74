"""Paths that may be local or in an object store."""

import glob
import os
import re
from collections.abc import Iterator
from typing import Self

from etils import epath
from etils.epath import gpath

from maxtrain.errors import CheckpointError

# TensorStore takes a backslash for a slash, keeps `.__lock` for itself, and needs UTF-8. Orbax makes a URL
# of any `gs:/`, and cuts a real one at `?` or `#`.
_UNUSABLE_ON_DISK = re.compile(r"\\|\.__lock(?=/|$)|gs:(?=/|$)|[\udc80-\udcff]")
_UNUSABLE_IN_URL = re.compile(r"[?#]")


class _LiteralPath(gpath.PosixGPath):
    """etils takes a path's own brackets and stars for part of a pattern, so Orbax would miss its files."""

    def glob(self, pattern: str) -> Iterator[Self]:
        for path in epath.Path(glob.escape(os.fspath(self))).glob(pattern):
            yield type(self)(path)


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def can_hold_checkpoints(path: epath.PathLike) -> bool:
    """Of the object stores, Orbax reads and commits its arrays only in Google's."""
    return not _is_in_another_store(path) and not _unusable_part(path)


def no_checkpoints_in(key: str, path: epath.PathLike) -> str:
    if _is_in_another_store(path):
        scheme = os.fspath(path).partition("://")[0]
        return (
            f"{key} is in {scheme}://, which cannot hold checkpoints. "
            "Use gs://, or a folder where it is mounted."
        )
    return (
        f"{key} leads to {os.fspath(absolute(path))!r}, and Orbax cannot keep checkpoints under a name with "
        f"{_unusable_part(path)!r}. Use another name, or a symbolic link to that folder."
    )


def _is_in_another_store(path: epath.PathLike) -> bool:
    return is_remote(path) and not os.fspath(path).startswith("gs://")


def _unusable_part(path: epath.PathLike) -> str:
    pattern = _UNUSABLE_IN_URL if is_remote(path) else _UNUSABLE_ON_DISK
    match = pattern.search(os.fspath(absolute(path)))
    return match[0] if match else ""


def absolute(path: epath.PathLike) -> epath.Path:
    """No character of the result, or of a path that is made from it, is taken for a pattern."""
    if not is_remote(path):
        return _LiteralPath(os.path.abspath(os.path.expanduser(path)))
    return _LiteralPath(path) if os.fspath(path).startswith("gs://") else epath.Path(path)


def replace_file(path: epath.Path, content: str | bytes) -> None:
    """Whatever stops this, the file is the old one or the new one."""
    data = content.encode() if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_remote(path):
        path.write_bytes(data)
        return
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.write_bytes(data)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise CheckpointError(f"Cannot write {path}: {error.strerror}.") from error
    draft.replace(path)
