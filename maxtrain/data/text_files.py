"""Plain text and JSON, in the encodings, line endings and compressions that people save them in."""

import abc
import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import json
import lzma
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from etils import epath

from maxtrain.data.shards import BLOCK_BYTES, MAX_RECORD_BYTES, TOO_LARGE, File, Record
from maxtrain.errors import DataError

_HEAD_CHARACTERS = 64 << 10  # These tell a file's encoding and layout.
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


def _detect_encoding(head: bytes) -> str | None:
    """None for UTF-8 with LF or CRLF, whose lines can be found without decoding."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) // 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8" if b"\r" in head[:-1] and b"\n" not in head else None


def _utf8(text: str | bytes) -> bytes:
    return text.encode(errors="surrogateescape") if isinstance(text, str) else text


class _Lines(File):
    """A file of lines. Offsets count its bytes, once it is decompressed and in UTF-8."""

    def __init__(self, path: epath.Path) -> None:
        super().__init__(path)
        with self.open() as file:
            magic = file.read(8)
            self._decompress = next((f for key, f in _DECOMPRESSORS.items() if re.match(key, magic)), None)
            file.seek(0)
            head = (self._decompress(file) if self._decompress else file).read(4 * _HEAD_CHARACTERS)
        self._encoding = _detect_encoding(head)
        text = head.decode(self._encoding or "utf-8", "replace").lstrip("\ufeff")[:_HEAD_CHARACTERS].strip()
        self._by_line = self._is_by_line(re.sub(r"\r\n?", "\n", text))
        self._seekable = not self._decompress and not self._encoding
        self.blocks = self.blocks if self._seekable else 1

    @abc.abstractmethod
    def _is_by_line(self, head: str) -> bool:
        """Whether, in a file that starts so, each line is a record."""

    @contextlib.contextmanager
    def _read(self, decode: bool = False) -> Iterator[IO[Any]]:
        """Bytes where they will do, or else text. What is not UTF-8 is kept, to be reported with its line."""
        encoding = self._encoding or "utf-8"
        errors = "surrogateescape" if encoding == "utf-8" else "strict"
        with self.open() as file:
            data = self._decompress(file) if self._decompress else file
            yield io.TextIOWrapper(data, encoding, errors) if decode or self._encoding else data

    def _lines(self, start: int) -> Iterator[tuple[int, bytes]]:
        """The lines that begin at `start` or later, each with its offset."""
        with self._read() as file:
            offset = 0
            if start and self._seekable:
                file.seek(start - 1)
                if not file.readline(BLOCK_BYTES + 1).endswith(b"\n"):
                    return  # The block lies within one line, which an earlier block reads.
                offset = file.tell()
            while line := _utf8(file.readline(MAX_RECORD_BYTES + 1)):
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
        with self._read() as file:
            while offset > 0 and (chunk := _utf8(file.read(min(offset, BLOCK_BYTES)))):
                number += chunk[:offset].count(b"\n")
                offset -= len(chunk)
        return number

    def locate(self, offset: int) -> str:
        return f"{self.name}, line {self._line_number(offset)}"


class TextFile(_Lines):
    """Blank lines part the documents. If the file's head has none, or only strays, each line is one."""

    def _is_by_line(self, head: str) -> bool:
        paragraphs = re.split(r"\n[ \t]*\n", head)
        return len(paragraphs) == 1 or max(map(len, paragraphs)) > _HEAD_CHARACTERS // 4

    def records(self, block: int, offset: int = 0) -> Iterator[Record]:
        return super().records(block, offset) if self._by_line else self._paragraphs(block, offset)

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
        return super().parse(content).replace("\r\n", "\n").rstrip(" \t\r\n")

    def locate(self, offset: int) -> str:
        if self._by_line:
            return super().locate(offset)
        return f"{self.name}, the paragraph from line {self._line_number(offset) + (offset > 0)}"


class JsonFile(_Lines):
    """Objects, one on each line; or else in an array or spread over lines, and then offsets count objects."""

    def __init__(self, path: epath.Path) -> None:
        super().__init__(path)
        self.blocks = self.blocks if self._by_line else 1

    def _is_by_line(self, head: str) -> bool:
        self.looks_like_json = bool(re.match(r'\[?\s*\{\s*"', head))
        return not re.match(r"\[|\{\s*\n", head)

    def records(self, block: int, offset: int = 0) -> Iterator[Record]:
        if self._by_line:
            return super().records(block, offset)
        values = (Record(index, len(text), text) for index, (_, text) in enumerate(self._values()))
        return itertools.islice(values, offset, None)

    def _values(self) -> Iterator[tuple[int, bytes]]:
        """The line and the text of each value, without ever holding the whole array."""
        decoder, gap = json.JSONDecoder(), re.compile(r"[\s,\ufeff]*")
        buffer, at, line, in_array = "", 0, 1, False
        with self._read(decode=True) as file:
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
                    # Cut off by the buffer's end, perhaps in a word or an escape, rather than broken.
                    cut = error.msg.startswith("Unterminated") or len(buffer) - error.pos < 16
                    if cut and len(rest) > MAX_RECORD_BYTES:
                        raise DataError(f"{self.name}, line {line}: {TOO_LARGE}") from None
                    if cut and (more := file.read(max(len(rest), BLOCK_BYTES))):
                        buffer, at = rest + more, 0
                        continue
                    if not rest and not in_array:
                        return
                    problem = f"broken or truncated JSON ({error.msg if rest else 'the array never ends'})"
                    line += buffer.count("\n", start, error.pos)
                    raise DataError(f"{self.name}, line {line}: {problem}") from None
                yield line, _utf8(buffer[start:at])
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
        if self._by_line:
            return super()._line_number(offset)
        return next(itertools.islice(self._values(), offset, None))[0]
