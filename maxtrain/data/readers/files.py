"""Finds the data files that a path names, and tells their formats.

Folders and globs are walked here, and not by fsspec, whose `find` and `glob` do not enter a folder that is
a symbolic link: its files would be left out without a word. The `glob` module knows no object stores.
"""

import fnmatch
import glob
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from etils import epath

from maxtrain.data.readers.records import ArrayRecordFile, ParquetFile, TFRecordFile, is_tfrecord_header
from maxtrain.data.readers.shards import ColumnChoice, Shard, reading, warn_once
from maxtrain.data.readers.tables import MissingColumn, TableFile
from maxtrain.data.readers.text import JsonFile, TextFile
from maxtrain.errors import DataError

_FORMATS = ".txt, .jsonl, .json, .csv or .tsv (each may be .gz or .zst), .parquet, .tfrecord or .array_record"
_SUFFIX = re.compile(
    r"\.(txt|jsonl?|ndjson|parquet|tfrecords?|array_?record)([-_.]\d+(-of-\d+)?)?(\.(gz|zstd?|bz2|xz))?$",
    re.IGNORECASE,
)
_TABLE_SUFFIX = re.compile(r"\.[ct]sv([-_.]\d+(-of-\d+)?)?(\.(gz|zstd?|bz2|xz))?$", re.IGNORECASE)
_HIDDEN = re.compile(r"\.|~\$")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|notice|notes?|changelog|requirements|manifest|meta(data)?|stats|state|config|features"
    r"|dataset_(infos?|dict)|tokenizer(_config)?|(check|md5|sha\d+)sums?)\.(txt|json|csv|tsv)|_.*",
    re.IGNORECASE,
)


def has_data_suffix(name: str) -> bool:
    return bool(_SUFFIX.search(name) or _TABLE_SUFFIX.search(name))


def check_found(pattern: str) -> None:
    """Raises `DataError` if there is nothing at the path. It opens no file."""
    with reading(pattern):
        path = epath.Path(pattern).expanduser()
        if not path.exists():
            _check_is_glob(path)
            if next(_glob(path), None) is None:
                raise _no_data_files(path)


def list_files(path: epath.Path) -> list[epath.Path]:
    """Every visible file of a file, folder or glob, sorted."""
    if path.exists():
        return sorted(_walk(path), key=str)
    _check_is_glob(path)
    return sorted(set(_glob(path)), key=str)


def open_files(pattern: str, choose_columns: ColumnChoice, finds_tables: bool) -> list[Shard]:
    """The shards of a file, folder or glob, in the order of their names."""
    with reading(pattern):
        paths = _find(epath.Path(pattern).expanduser(), choose_columns, finds_tables)
    with ThreadPoolExecutor(16) as pool:  # In an object store, each file costs a round trip.
        return list(pool.map(lambda path: open_file(path, choose_columns), paths))


def open_file(path: epath.Path, choose_columns: ColumnChoice) -> Shard:
    """The reader for one file. Only tables and Parquet leave columns unread; the others give them all."""
    with reading(path):
        _refuse_annex_link(path)
        suffix = _SUFFIX.search(path.name)
        kind = suffix[1].lower() if suffix else _detect(path)
        if kind == "parquet":
            return ParquetFile(path, choose_columns)
        if kind == "table":
            return TableFile(path, choose_columns)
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
        return "table"
    return "json" if JsonFile(path).looks_like_json else "txt"


def _find(path: epath.Path, choose_columns: ColumnChoice, finds_tables: bool) -> list[epath.Path]:
    """The data files of a file, folder or glob, sorted."""
    if path.is_file():
        return [path]
    is_folder = path.is_dir()
    if not is_folder:
        _check_is_glob(path)
    found = sorted(set(_walk(path) if is_folder else _glob(path)), key=str)
    _refuse_tfds(path, found)

    known = [file for file in found if _SUFFIX.search(file.name)]
    if finds_tables:
        tables = [file for file in found if _TABLE_SUFFIX.search(file.name)]
        if any(not _ABOUT_THE_DATA.fullmatch(file.name) for file in known):
            # Beside other data, a table is often its index.
            tables = [file for file in tables if _has_columns(file, choose_columns)]
        known = sorted({*known, *tables}, key=str)
    chosen = [file for file in known if not _ABOUT_THE_DATA.fullmatch(file.name)]
    if not chosen:
        chosen = known
    if not chosen and not is_folder:
        chosen = found  # A glob may mean files of any name, such as `*.py`.
    if not chosen:
        raise _no_data_files(path)

    left_out = sorted({file.name for file in set(found) - set(chosen)})
    if left_out:
        warn_once(f"{path}: not read, as they do not look like data: {', '.join(left_out):.300}")
    # Beside files of other formats, a .txt or .json file is often a note about them, and a table a copy.
    doubtful = [file.name for file in chosen if file.name.lower().endswith((".txt", ".json", ".csv", ".tsv"))]
    if is_folder and 0 < len(doubtful) < len(chosen):
        names = ", ".join(doubtful)
        warn_once(f"{path}: these are read as data too, unless a glob leaves them out: {names:.300}")
    return chosen


def _refuse_annex_link(path: epath.Path) -> None:
    if os.path.islink(path) and not path.exists() and "annex/objects" in os.readlink(path):
        raise DataError(f"{path} is a git-annex link, and not the data. Fetch that with `git annex get`.")


def _check_is_glob(path: epath.Path) -> None:
    """For a path at which there is no file or folder."""
    _refuse_annex_link(path)
    if not glob.has_magic(str(path)):
        raise DataError(f"{path} does not exist")


def _no_data_files(path: epath.Path) -> DataError:
    return DataError(f"{path} has no data files: looked for {_FORMATS}")


def _has_columns(path: epath.Path, choose_columns: ColumnChoice) -> bool:
    """Whether a table has the columns to read. Any other fault of it is raised."""
    try:
        TableFile(path, choose_columns)
    except MissingColumn:
        return False
    return True


def _refuse_tfds(path: epath.Path, found: list[epath.Path]) -> None:
    for file in found:
        if file.name == "features.json" and file.with_name("dataset_info.json") in found:
            raise DataError(
                f"{path} holds a TFDS dataset, whose splits would be mixed; name its folder, {file.parent}"
            )


def _walk(path: epath.Path) -> Iterator[epath.Path]:
    """Every visible file at or below `path`."""
    if not path.is_dir():
        yield path
        return
    for child in _children(path):
        if child.name.startswith("_") and child.is_dir():
            continue  # Such as __MACOSX and Spark's _temporary.
        yield from _walk(child)


def _children(folder: epath.Path) -> list[epath.Path]:
    # An object store may list a folder's placeholder among its children, with no name.
    return [child for child in folder.iterdir() if child != folder and not _HIDDEN.match(child.name)]


def _glob(pattern: epath.Path) -> Iterator[epath.Path]:
    """Every visible file at or below the matches. `**` stands for any number of folders."""
    root = next(parent for parent in pattern.parents if not glob.has_magic(str(parent)))
    return _match_below(root, pattern.parts[len(root.parts) :])


def _match_below(path: epath.Path, parts: tuple[str, ...]) -> Iterator[epath.Path]:
    """What `_glob` gives for the pattern that is `path`, followed by `parts`."""
    if not parts:
        yield from _walk(path)
        return
    if not path.is_dir():
        return
    first, rest = parts[0], parts[1:]
    if first == "**":
        yield from _match_below(path, rest)
    for child in _children(path):
        if first == "**":
            yield from _match_below(child, parts)
        elif fnmatch.fnmatchcase(child.name, first):
            yield from _match_below(child, rest)
