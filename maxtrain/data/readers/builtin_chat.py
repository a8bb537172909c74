"""Conversations and preference pairs that need no files: small questions whose answers code can work out."""

import functools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

_QUESTIONS = 20_000
_HELD_OUT = 200
_WORD_LETTERS = "abcdefghiklmnoprstuw"

Draw = Callable[[int], int]  # Gives a whole number from 0 up to, but not including, its argument.


class _Task(NamedTuple):
    question: str
    right: str
    wrong: str


def _word(draw: Draw) -> str:
    return "".join(_WORD_LETTERS[draw(len(_WORD_LETTERS))] for _ in range(3 + draw(3)))


def _add(draw: Draw) -> _Task:
    one, other = draw(100), draw(100)
    total = one + other
    return _Task(f"What is {one} + {other}?", f"It is {total}.", f"It is {total + 1 + draw(30)}.")


def _compare(draw: Draw) -> _Task:
    low = draw(100)
    high = low + 1 + draw(100)
    first, second = (low, high) if draw(2) else (high, low)
    return _Task(f"Which is larger, {first} or {second}?", f"{high} is larger.", f"{low} is larger.")


def _shout(draw: Draw) -> _Task:
    word = _word(draw)
    return _Task(f"Write {word} in capitals.", word.upper(), word)


def _spell(draw: Draw) -> _Task:
    word = _word(draw)
    return _Task(f"Spell {word}.", "-".join(word), "-".join(word[1:]))


@functools.cache
def _tasks() -> list[_Task]:
    """No question occurs twice, so the held-out ones are never trained on."""
    generator = random.Random(0)  # Only its `random` is promised to stay the same in every Python.

    def draw(limit: int) -> int:
        return int(generator.random() * limit)

    kinds = (_add, _compare, _shout, _spell)
    tasks: dict[str, _Task] = {}
    while len(tasks) < _QUESTIONS:
        task = kinds[draw(len(kinds))](draw)
        tasks.setdefault(task.question, task)
    return list(tasks.values())


def _part(held_out: bool) -> list[_Task]:
    return _tasks()[:_HELD_OUT] if held_out else _tasks()[_HELD_OUT:]


def conversations(held_out: bool) -> list[dict[str, Any]]:
    return [{"question": task.question, "answer": task.right} for task in _part(held_out)]


def pairs(held_out: bool) -> list[dict[str, Any]]:
    return [
        {"question": task.question, "chosen": task.right, "rejected": task.wrong} for task in _part(held_out)
    ]
