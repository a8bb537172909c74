"""Plain text and JSON, in the encodings, line endings and compressions that people save them in."""

import bz2
import codecs
import contextlib
import functools
import gzip
import io
import itertools
import json
import lzma
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from maxtrain.data.shards import BLOCK_BYTES, MAX_RECORD_BYTES, TOO_LARGE, File, Record
from maxtrain.errors import DataError

_HEAD_BYTES = 64 << 10
_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _open_zstd(file: IO[bytes]) -> IO[bytes]:
    import pyarrow  # Unlike the zstandard package, it notices a truncated file.

    return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))


_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}


class _Lines(File):
    """A file of lines. Offsets count its bytes, once it is decompressed and in UTF-8."""

    @functools.cached_property
    def _decompressor(self) -> Callable[[IO[bytes]], IO[bytes]] | None:
        with self.open() as file:
            magic = file.read(8)
        return next((opener for pattern, opener in _DECOMPRESSORS.items() if re.match(pattern, magic)), None)

    @contextlib.contextmanager
    def _bytes(self) -> Iterator[IO[bytes]]:
        with self.open() as file:
            yield self._decompressor(file) if self._decompressor else file

    @functools.cached_property
    def _encoding(self) -> str | None:
        """None for UTF-8 with LF or CRLF, whose lines can be found without decoding."""
        with self._bytes() as file:
            head = file.read(_HEAD_BYTES)
        for mark, encoding in _MARKS.items():
            if head.startswith(mark):
                return encoding
        even, odd = head[::2].count(0), head[1::2].count(0)
        if abs(even - odd) > len(head) // 4:
            return "utf-16-be" if even > odd else "utf-16-le"
        return "utf-8" if b"\r" in head[:-1] and b"\n" not in head else None

    @contextlib.contextmanager
    def _text(self) -> Iterator[IO[str]]:
        """Bytes that are not UTF-8 pass through, to be reported with their line."""
        errors = "surrogateescape" if self._encoding in (None, "utf-8") else "strict"
        with self._bytes() as file:
            yield io.TextIOWrapper(file, self._encoding or "utf-8", errors)

    def _head(self) -> str:
        with self._text() as file:
            return file.read(_HEAD_BYTES).lstrip("\ufeff").strip()

    @property
    def _seekable(self) -> bool:
        return not self._decompressor and not self._encoding

    @functools.cached_property
    def blocks(self) -> int:
        return super().blocks if self.size > BLOCK_BYTES and self._seekable else 1

    def _lines(self, start: int = 0) -> Iterator[tuple[int, bytes]]:
        """The lines that begin at `start` or later, each with its offset."""
        file: IO[Any]
        with self._text() if self._encoding else self._bytes() as file:
            offset = file.seek(start - 1) if start and self._seekable else 0
            while line := file.readline(MAX_RECORD_BYTES + 1):
                line = line.encode(errors="surrogateescape") if self._encoding else line
                if len(line) > MAX_RECORD_BYTES:
                    raise self.damage(offset, TOO_LARGE)
                if offset >= start:
                    yield offset, line.removeprefix(codecs.BOM_UTF8)
                offset += len(line)

    def _bounds(self, block: int, offset: int) -> tuple[int, float]:
        span = self.span(block, offset, self.size)
        return span.start, span.stop if block + 1 < self.blocks else float("inf")

    def records(self, block: int, offset: int = 0) -> Iterator[Record]:
        start, stop = self._bounds(block, offset)
        for offset, line in self._lines(start):
            if offset >= stop:
                return
            if line.strip():
                yield Record(offset, len(line), line)

    def parse(self, content: Any) -> Any:
        try:
            text = content.decode()
        except UnicodeDecodeError as error:
            byte = content[error.start]
            raise ValueError(f"unknown encoding (byte {byte:#x}); save the file as UTF-8") from None
        if "\0" in text:
            raise ValueError("a NUL byte: the file is damaged, binary or in an unknown encoding; use UTF-8")
        return text

    def _line_number(self, offset: int) -> int:
        """Counted only for a message: blocks are read without knowing what comes before them."""
        number = 1
        with self._text() if self._encoding else self._bytes() as file:
            while offset > 0 and (chunk := file.read(min(offset, BLOCK_BYTES))):
                chunk = chunk.encode(errors="surrogateescape") if isinstance(chunk, str) else chunk
                number += chunk[:offset].count(b"\n")
                offset -= len(chunk)
        return number

    def locate(self, offset: int) -> str:
        return f"{self.name}, line {self._line_number(offset)}"


class TextFile(_Lines):
    """Blank lines part the documents. If the head of the file has none, each line is a document."""

    @functools.cached_property
    def _has_paragraphs(self) -> bool:
        return re.search(r"\n[ \t]*\n", self._head()) is not None

    def records(self, block: int, offset: int = 0) -> Iterator[Record]:
        return self._paragraphs(block, offset) if self._has_paragraphs else super().records(block, offset)

    def _paragraphs(self, block: int, offset: int) -> Iterator[Record]:
        """A paragraph's offset is that of the blank line before it, which a reader that starts there sees."""
        start, stop = self._bounds(block, offset)
        begin, paragraph = None if start else 0, bytearray()
        for offset, line in itertools.chain(self._lines(start), [(-1, b"")]):
            if not line.strip():
                if begin is not None and paragraph:
                    yield Record(begin, len(paragraph), bytes(paragraph))
                begin, paragraph = offset, bytearray()
            elif begin is not None:
                paragraph += line
                if len(paragraph) > MAX_RECORD_BYTES:
                    raise self.damage(begin, f"{TOO_LARGE} with blank lines")
            if (offset if begin is None else begin) >= stop:
                return

    def parse(self, content: bytes) -> str:
        return super().parse(content).replace("\r\n", "\n").rstrip("\r\n")

    def locate(self, offset: int) -> str:
        if not self._has_paragraphs:
            return super().locate(offset)
        return f"{self.name}, the paragraph from line {self._line_number(offset) + (offset > 0)}"


class JsonFile(_Lines):
    """Objects, one on each line; or else in an array or spread over lines, and then offsets count objects."""

    def looks_like_json(self) -> bool:
        return re.match(r'\[?\s*\{\s*"', self._head()) is not None

    @functools.cached_property
    def _one_per_line(self) -> bool:
        return re.match(r"\[|\{\s*\n", self._head()) is None

    @property
    def _seekable(self) -> bool:
        return super()._seekable and self._one_per_line

    def records(self, block: int, offset: int = 0) -> Iterator[Record]:
        if self._one_per_line:
            return super().records(block, offset)
        values = (Record(index, len(text), text) for index, (_, text) in enumerate(self._values()))
        return itertools.islice(values, offset, None)

    def _values(self) -> Iterator[tuple[int, bytes]]:
        """The line and the text of each value, without ever holding the whole array."""
        decoder, gap = json.JSONDecoder(), re.compile(r"[\s,\ufeff]*")
        buffer, at, line, in_array = "", 0, 1, False
        with self._text() as file:
            while True:
                start = gap.match(buffer, at).end()  # type: ignore[union-attr]
                line += buffer.count("\n", at, start)
                if buffer.startswith("]" if in_array else "[", start):
                    at, in_array = start + 1, not in_array
                    continue
                try:
                    _, at = decoder.raw_decode(buffer, start)
                except json.JSONDecodeError as error:
                    rest = buffer[start:]
                    room = MAX_RECORD_BYTES - len(rest)
                    if room > 0 and (more := file.read(min(room, max(len(rest), BLOCK_BYTES)))):
                        buffer, at = rest + more, 0
                        continue
                    if not rest and not in_array:
                        return
                    problem = f"broken JSON ({error.msg})" if rest else "truncated: the array never ends"
                    problem += f", or {TOO_LARGE}" if room <= 0 else ""
                    line += buffer.count("\n", start, error.pos)
                    raise DataError(f"{self.name}, line {line}: {problem}") from None
                yield line, buffer[start:at].encode(errors="surrogateescape")
                line += buffer.count("\n", start, at)

    def parse(self, content: bytes) -> dict[str, Any]:
        try:
            row = json.loads(super().parse(content))
        except json.JSONDecodeError as error:
            raise ValueError(f"broken or truncated JSON ({error.msg}, character {error.pos + 1})") from None
        if not isinstance(row, dict):
            raise ValueError(f'expected an object such as {{"text": "..."}}, found {row!r:.60}')
        return row

    def _line_number(self, offset: int) -> int:
        if self._one_per_line:
            return super()._line_number(offset)
        return next(itertools.islice(self._values(), offset, None))[0]
