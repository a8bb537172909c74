"""Finds the data files that a path names, and tells their formats."""

import fnmatch
import glob
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from etils import epath

from maxtrain.data.record_files import ArrayRecordFile, ParquetFile, TFRecordFile, is_tfrecord_header
from maxtrain.data.shards import Shard, reading, warn_once
from maxtrain.data.text_files import JsonFile, TextFile
from maxtrain.errors import DataError

_FORMATS = ".txt, .jsonl or .json (each may be .gz or .zst), .parquet, .tfrecord or .array_record"
_SUFFIX = re.compile(
    r"\.(txt|jsonl?|ndjson|parquet|tfrecords?|array_?record)([-_.]\d+(-of-\d+)?)?(\.(gz|zstd?|bz2|xz))?$",
    re.IGNORECASE,
)
_HIDDEN = re.compile(r"\.|~\$")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|notice|notes?|changelog|requirements|manifest|meta(data)?|stats|state|config|features"
    r"|dataset_(infos?|dict)|tokenizer(_config)?|(check|md5|sha\d+)sums?)\.(txt|json)|_.*",
    re.IGNORECASE,
)


def open_files(pattern: str, column: str) -> list[Shard]:
    """The shards of a file, folder or glob, in the order of their names."""
    with reading(pattern):
        paths = _find(epath.Path(pattern).expanduser())
    with ThreadPoolExecutor(16) as pool:  # In an object store, each file costs a round trip.
        return list(pool.map(lambda path: open_file(path, column), paths))


def open_file(path: epath.Path, column: str) -> Shard:
    with reading(path):
        suffix = _SUFFIX.search(path.name)
        kind = suffix[1].lower() if suffix else _detect(path)
        if kind == "parquet":
            return ParquetFile(path, column)
        if kind.startswith("tfrecord"):
            return TFRecordFile(path)
        if kind.startswith("array"):
            return ArrayRecordFile(path)
        return TextFile(path) if kind == "txt" else JsonFile(path)


def _detect(path: epath.Path) -> str:
    """The format of a file whose name does not tell it."""
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith(b"\x83\xaf\x70\xd1"):
        return "array_record"
    if is_tfrecord_header(head):
        return "tfrecord"
    if re.search(r"\.[ct]sv\b", path.name, re.IGNORECASE):
        raise DataError(f"{path} is a table, which would be misread as text; convert it to {_FORMATS}")
    return "json" if JsonFile(path).looks_like_json else "txt"


def _find(path: epath.Path) -> list[epath.Path]:
    if path.is_file():
        return [path]
    is_folder = path.is_dir()
    if not is_folder and not glob.has_magic(str(path)):
        raise DataError(f"{path} does not exist")
    found = sorted(set(_walk(path) if is_folder else _glob(path)), key=str)
    for file in found:
        if file.name == "features.json" and file.with_name("dataset_info.json") in found:
            raise DataError(
                f"{path} holds a TFDS dataset, whose splits would be mixed; name its folder, {file.parent}"
            )
    known = [file for file in found if _SUFFIX.search(file.name)]
    chosen = [file for file in known if not _ABOUT_THE_DATA.fullmatch(file.name)] or known
    if not is_folder:  # A glob may mean files of any name, such as `*.py`.
        chosen = chosen or found
    if not chosen:
        raise DataError(f"{path} has no data files: looked for {_FORMATS}")
    if others := sorted({file.name for file in set(found) - set(chosen)}):
        warn_once(f"{path}: not read, as they do not look like data: {', '.join(others):.300}")
    loose = [file.name for file in chosen if re.search(r"\.(txt|json)$", file.name, re.IGNORECASE)]
    if is_folder and 0 < len(loose) < len(chosen):
        warn_once(
            f"{path}: these are read as data too, unless a glob leaves them out: {', '.join(loose):.300}"
        )
    return chosen


def _walk(path: epath.Path) -> Iterator[epath.Path]:
    """Every visible file at or below `path`."""
    if not path.is_dir():
        yield path
        return
    for child in _children(path):
        if not (child.name.startswith("_") and child.is_dir()):  # Such as __MACOSX and Spark's _temporary.
            yield from _walk(child)


def _children(folder: epath.Path) -> list[epath.Path]:
    # An object store may list a folder's placeholder among its children, with no name.
    return [child for child in folder.iterdir() if child != folder and not _HIDDEN.match(child.name)]


def _glob(pattern: epath.Path) -> Iterator[epath.Path]:
    """Every visible file at or below the matches. Unlike epath's glob, it knows `**`."""

    def below(path: epath.Path, parts: tuple[str, ...]) -> Iterator[epath.Path]:
        if not parts:
            yield from _walk(path)
        elif path.is_dir():
            if parts[0] == "**":
                yield from below(path, parts[1:])
            for child in _children(path):
                if fnmatch.fnmatchcase(child.name, parts[0]):
                    yield from below(child, parts if parts[0] == "**" else parts[1:])

    root = next(parent for parent in pattern.parents if not glob.has_magic(str(parent)))
    return below(root, pattern.parts[len(root.parts) :])
