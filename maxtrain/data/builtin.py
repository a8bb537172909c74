"""Data that needs no files: text that every Python has, and random tokens."""

import functools
import re
import sysconfig
from pathlib import Path

import numpy as np

from maxtrain.data.shards import InMemory, Shard

_PACKAGES = (
    "asyncio collections concurrent ctypes email html http importlib json logging multiprocessing re "
    "tomllib unittest urllib wsgiref xml xmlrpc"
)
_PASSAGE_CHARACTERS = 1500
_HELD_OUT = 100  # One passage in so many.


@functools.cache
def _passages() -> list[str]:
    """Python's reference manual and standard library, cut at blank lines so that they shuffle well."""
    from pydoc_data.topics import topics

    root = Path(sysconfig.get_path("stdlib"))
    files = [file for folder in [".", *_PACKAGES.split()] for file in sorted((root / folder).glob("*.py"))]
    texts = [*topics.values()]
    texts += [file.read_text("utf-8", "replace") for file in files if not file.name.startswith("_sysconfig")]
    size = _PASSAGE_CHARACTERS  # a table with no blank line in as much again is cut at a line's end
    passage = re.compile(rf"(?s)(?=\S)(?:.{{{size}}}(?:.{{0,{size}}}?(?=\n\n|\Z)|[^\n]*)|.+)")
    return [found for text in dict.fromkeys(texts) for found in passage.findall(text)]


def corpus(held_out: bool) -> Shard:
    chosen = [text for index, text in enumerate(_passages()) if (index % _HELD_OUT == 0) == held_out]
    return InMemory("the built-in corpus", chosen)


def random_tokens(seed: int, rows: range, length: int, vocab_size: int) -> list[np.ndarray]:
    """One document for each row, which fills it and depends on no other row."""
    generators = (np.random.RandomState([seed % 2**32, row]) for row in rows)
    return [generator.randint(vocab_size, size=length + 1, dtype=np.int32) for generator in generators]
