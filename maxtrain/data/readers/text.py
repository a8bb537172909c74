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
import math
import re
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import IO, Any

from etils import epath

from maxtrain.data.readers.shards import BLOCK_BYTES, MAX_RECORD_BYTES, TOO_LARGE, BareDocument, File, Record
from maxtrain.errors import DataError

_HEAD_CHARACTERS = 64 << 10  # These tell a file's encoding and layout.
_LONGEST_PARAGRAPH = _HEAD_CHARACTERS // 4  # With a longer one in a file's head, its blank lines are strays.
_RATIO_BYTES = 2 << 20  # So much of a file tells how well it is compressed.
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_LONGEST_CUT_TOKEN = 16  # Characters of a JSON word or escape that the end of a buffer may have cut in two.


def _open_gzip(file: IO[bytes]) -> IO[bytes]:
    stream: Any = gzip.open(file)  # noqa: SIM115 (its owner closes `file`)
    return io.BufferedReader(stream, _HEAD_CHARACTERS)  # Its own `readline` runs in Python.


def _open_zstd(file: IO[bytes]) -> IO[bytes]:
    import pyarrow  # Unlike the zstandard package, it notices a truncated file.

    return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))


# By a file's first bytes. fsspec goes by its name, which may hide the compression, and reads zstd through
# the zstandard package, so that a truncated file would only seem shorter.
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b\x08": _open_gzip,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}


def _decompressor_for(magic: bytes) -> Callable[[IO[bytes]], Any] | None:
    for pattern, decompress in _DECOMPRESSORS.items():
        if re.match(pattern, magic):
            return decompress
    return None


def _detect_encoding(head: bytes) -> str:
    encoding = json.detect_encoding(head)
    if encoding in ("utf-16", "utf-32"):  # The two that it tells by a byte order mark.
        return encoding
    # Without a mark it goes by four bytes, which is enough for JSON only. It takes UTF-16 that starts with
    # a curly quote for UTF-8, and UTF-8 with an early NUL for UTF-16. So the zeros of the whole head decide.
    even_zeros = head[::2].count(0)
    odd_zeros = head[1::2].count(0)
    if abs(even_zeros - odd_zeros) <= len(head) // 4:
        return "utf-8"
    return "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"


def _as_utf8(text: str | bytes) -> bytes:
    return text.encode(errors="surrogateescape") if isinstance(text, str) else text


def _decode(content: bytes) -> str:
    """A record's text. Raises `ValueError`."""
    try:
        text = content.decode()
    except UnicodeDecodeError as error:
        byte = content[error.start]
        raise ValueError(f"unknown encoding (byte {byte:#x}); save the file as UTF-8") from None
    if "\0" in text:
        raise ValueError("a NUL byte: the file is damaged, binary or in an unknown encoding; use UTF-8")
    return text


def decode_file(content: bytes) -> str:
    """The text of a whole small file, with LF for its line endings. Raises `ValueError`."""
    encoding = _detect_encoding(content)
    text = _decode(content) if encoding == "utf-8" else content.decode(encoding)
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def check_text(text: str) -> None:
    """Raises `ValueError` for what `_decode` refuses, in text that was decoded with its bad bytes kept."""
    if "\0" in text or not text.isascii():
        _decode(_as_utf8(text))


class Lines(File):
    """A file of lines. Offsets count its bytes, once it is decompressed and in UTF-8."""

    def __init__(self, path: epath.Path) -> None:
        super().__init__(path)
        with self.open() as file:
            self._decompress = _decompressor_for(file.read(8))
        with self._open_bytes() as file:
            head = file.read(4 * _HEAD_CHARACTERS)
        self._encoding = _detect_encoding(head)

        # The lines of UTF-8 with LF or CRLF are found without decoding it, so it can be entered at any byte.
        ends_lines_with_cr = b"\r" in head[:-1] and b"\n" not in head
        self._needs_decoding = self._encoding != "utf-8" or ends_lines_with_cr
        self._seekable = not self._decompress and not self._needs_decoding
        if not self._seekable:
            self._make_sequential()

        text = head.decode(self._encoding, "replace").lstrip("\ufeff")
        text = text[:_HEAD_CHARACTERS].strip()
        self._read_head(re.sub(r"\r\n?", "\n", text))

    def _make_sequential(self) -> None:
        self.blocks = 1
        self.is_sequential = True

    @abc.abstractmethod
    def _read_head(self, head: str) -> None:
        """Learns the file's layout from its start."""

    @contextlib.contextmanager
    def _open_bytes(self) -> Iterator[IO[bytes]]:
        with self.open() as file:
            yield self._decompress(file) if self._decompress else file

    @contextlib.contextmanager
    def _open_text(self) -> Iterator[IO[str]]:
        # Bytes that are not UTF-8 are kept, to be reported with their line.
        errors = "surrogateescape" if self._encoding == "utf-8" else "strict"
        with self._open_bytes() as file:
            yield io.TextIOWrapper(file, self._encoding, errors)

    def _open_lines(self) -> contextlib.AbstractContextManager[IO[Any]]:
        return self._open_text() if self._needs_decoding else self._open_bytes()

    def _lines(self, start: int) -> Iterator[tuple[int, bytes]]:
        """The lines that begin at `start` or later, each with its offset."""
        with self._open_lines() as file:
            offset = 0
            if start and self._seekable:
                file.seek(start - 1)
                if not file.readline(BLOCK_BYTES + 1).endswith(b"\n"):
                    return  # The block lies within one line, which an earlier block reads.
                offset = file.tell()
            while line := _as_utf8(file.readline(MAX_RECORD_BYTES + 1)):
                if len(line) > MAX_RECORD_BYTES:
                    raise self.error_at(offset, TOO_LARGE)
                if offset >= start:
                    yield offset, line.removeprefix(codecs.BOM_UTF8)
                offset += len(line)

    def _bounds(self, block: int, offset: int) -> tuple[int, float]:
        """The offsets between which the block's records begin."""
        span = self.span(block, offset, self.size)
        if block == self.blocks - 1:
            return span.start, math.inf  # Decompressed or decoded, a file may be longer than its size.
        return span.start, span.stop

    def records(self, block: int, offset: int = 0) -> Iterator[Record]:
        start, stop = self._bounds(block, offset)
        for offset, line in self._lines(start):
            if offset >= stop:
                return
            if line.strip():
                yield Record(offset, len(line), line)

    @property
    def stores_records_plainly(self) -> bool:
        return not self.is_sequential

    def share_of_block(self, block: int, head: Sequence[Record]) -> Fraction:
        stored_size = Fraction(self.size, self.blocks)
        return sum(record.size for record in head) / (stored_size * self._expansion())

    def _expansion(self) -> Fraction:
        """The bytes of UTF-8 that a stored byte gives, going by the file's start."""
        if self._seekable:
            return Fraction(1)
        with self.open() as file:
            start = file.read(_RATIO_BYTES)
        stream = self._decompress(io.BytesIO(start)) if self._decompress else io.BytesIO(start)
        decoder = codecs.getincrementaldecoder(self._encoding)("replace")
        size = 0
        with contextlib.suppress(EOFError, OSError):  # The start alone is a truncated file.
            while size < 64 * _RATIO_BYTES and (chunk := stream.read(_HEAD_CHARACTERS)):
                size += len(decoder.decode(chunk).encode())
        return Fraction(max(size, len(start) // 4, 1), len(start))

    def _line_number(self, offset: int) -> int:
        """The line of the record at `offset`. It reads the file up to there, so it is for messages only."""
        number = 1
        remaining = offset
        with self._open_lines() as file:
            while remaining > 0:
                chunk = _as_utf8(file.read(min(remaining, BLOCK_BYTES)))
                if not chunk:
                    break
                number += chunk[:remaining].count(b"\n")
                remaining -= len(chunk)
        return number

    def locate(self, offset: int) -> str:
        return f"{self.name}, line {self._line_number(offset)}"


class TextFile(Lines):
    """Blank lines part the documents. If the file's head has none, or only strays, each line is one."""

    def _read_head(self, head: str) -> None:
        paragraphs = re.split(r"\n[ \t]*\n", head)
        self._by_line = len(paragraphs) == 1 or max(map(len, paragraphs)) > _LONGEST_PARAGRAPH

    def records(self, block: int, offset: int = 0) -> Iterator[Record]:
        if self._by_line:
            return super().records(block, offset)
        return self._paragraphs(block, offset)

    def _paragraphs(self, block: int, offset: int) -> Iterator[Record]:
        """A paragraph's offset is that of the blank line before it, which a reader that starts there sees."""
        start, stop = self._bounds(block, offset)
        # A block that starts inside a paragraph leaves it to the block before, and waits for a blank line.
        begin = 0 if start == 0 else None
        paragraph = bytearray()
        for offset, line in self._lines(start):
            if not line.strip():
                if begin is not None and paragraph:
                    yield Record(begin, len(paragraph), bytes(paragraph))
                begin = offset
                paragraph.clear()
            elif begin is not None:
                paragraph += line
                if len(paragraph) > MAX_RECORD_BYTES:
                    raise self.error_at(begin, f"{TOO_LARGE} with blank lines")
            earliest_to_come = offset if begin is None else begin
            if earliest_to_come >= stop:
                return
        if begin is not None and paragraph:
            yield Record(begin, len(paragraph), bytes(paragraph))

    def parse(self, content: bytes) -> BareDocument:
        text = _decode(content).replace("\r\n", "\n")
        return BareDocument(text=text.rstrip(" \t\r\n"))

    def locate(self, offset: int) -> str:
        if self._by_line:
            return super().locate(offset)
        line = self._line_number(offset)
        if offset > 0:
            line += 1  # The offset is that of the blank line before the paragraph.
        return f"{self.name}, the paragraph from line {line}"


class JsonFile(Lines):
    """Objects, one on each line; or else in an array or spread over lines, and then offsets count objects."""

    def __init__(self, path: epath.Path) -> None:
        super().__init__(path)
        if not self._by_line:
            self._make_sequential()

    def _read_head(self, head: str) -> None:
        self.looks_like_json = bool(re.match(r'\[?\s*\{\s*"', head))
        is_array = head.startswith("[")
        is_indented = re.match(r"\{\s*\n", head)
        self._by_line = not is_array and not is_indented

    def records(self, block: int, offset: int = 0) -> Iterator[Record]:
        if self._by_line:
            return super().records(block, offset)
        values = (Record(index, len(text), text) for index, (_, text) in enumerate(self._values()))
        return itertools.islice(values, offset, None)

    def _values(self) -> Iterator[tuple[int, bytes]]:
        """The line and the text of each value, without ever holding the whole array.

        ijson gives values but not where they lie. A record's size is that of its text, indentation and
        escapes included, and messages name its line. ijson also refuses the NaN that Python writes.
        """
        decoder = json.JSONDecoder()
        buffer = ""
        end = 0  # Of what has been used of the buffer.
        line = 1
        in_array = False
        with self._open_text() as file:
            while True:
                start = _BETWEEN_VALUES.match(buffer, end).end()  # type: ignore[union-attr]
                line += buffer.count("\n", end, start)
                if buffer.startswith("]" if in_array else "[", start):
                    in_array = not in_array
                    end = start + 1
                    continue
                try:
                    _, end = decoder.raw_decode(buffer, start)
                except json.JSONDecodeError as error:
                    rest = buffer[start:]
                    more = self._read_on(file, rest, line) if _may_be_cut_off(error) else ""
                    if more:
                        buffer = rest + more
                        end = 0
                        continue
                    if not rest and not in_array:
                        return
                    line += buffer.count("\n", start, error.pos)
                    cause = error.msg if rest else "the array never ends"
                    raise DataError(f"{self.name}, line {line}: broken or truncated JSON ({cause})") from None
                yield line, _as_utf8(buffer[start:end])
                line += buffer.count("\n", start, end)

    def _read_on(self, file: IO[str], unfinished: str, line: int) -> str:
        """More of the value that starts on `line`. Doubling what is held parses a long one seldom."""
        if len(unfinished) > MAX_RECORD_BYTES:
            raise DataError(f"{self.name}, line {line}: {TOO_LARGE}") from None
        return file.read(max(len(unfinished), BLOCK_BYTES))

    def parse(self, content: bytes) -> dict[str, Any]:
        try:
            row = json.loads(_decode(content))
        except json.JSONDecodeError as error:
            raise ValueError(f"broken or truncated JSON ({error.msg}, character {error.pos + 1})") from None
        if not isinstance(row, dict):
            raise ValueError(f'expected an object such as {{"text": "..."}}, found {row!r:.60}')
        return row

    def _line_number(self, offset: int) -> int:
        if self._by_line:
            return super()._line_number(offset)
        line, _ = next(itertools.islice(self._values(), offset, None))
        return line


def _may_be_cut_off(error: json.JSONDecodeError) -> bool:
    """Whether the JSON may only have failed because the buffer ends in the middle of it."""
    return error.msg.startswith("Unterminated") or len(error.doc) - error.pos < _LONGEST_CUT_TOKEN
