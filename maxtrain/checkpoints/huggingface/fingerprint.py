"""A checksum of all of a Hugging Face model's tensors, however they are spread over files."""

import functools
import os
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from etils import epath

from maxtrain.checkpoints.huggingface.files import Tensor
from maxtrain.runtime import process
from maxtrain.runtime.paths import is_remote

_PIECE_BYTES = 2**24


def fingerprint_of(stored: Iterable[Tensor]) -> str:
    """All processes call this, and each reads its share of the tensors."""
    tensors = sorted(stored, key=lambda tensor: tensor.name)
    versions = {file: _version(file) for file in {tensor.file for tensor in tensors}}
    index, count = process.place()
    with ThreadPoolExecutor(8) as pool:
        own = sum(pool.map(lambda tensor: _checksum(tensor, versions[tensor.file]), tensors[index::count]))
    return f"{len(tensors)} tensors with checksum {sum(process.gather(own)):x}"


def _version(file: epath.Path) -> int:
    """It changes when the file is written."""
    return file.stat().mtime if is_remote(file) else os.stat(file).st_mtime_ns


@functools.cache  # A command may open its base several times.
def _checksum(tensor: Tensor, version: int) -> int:
    checksum = zlib.crc32(f"{tensor.name} {tensor.dtype} {tensor.shape}".encode())
    with tensor.file.open("rb") as file:
        file.seek(tensor.offset)
        for start in range(0, tensor.size, _PIECE_BYTES):
            checksum = zlib.crc32(file.read(min(_PIECE_BYTES, tensor.size - start)), checksum)  # type: ignore[arg-type]
    return checksum
