"""Finds the final answer in a text, and compares it with the right one. Nothing is evaluated as code."""

import re
from fractions import Fraction

_GSM8K_MARK = "####"
_BOX = "\\boxed{"
_LONGEST_NUMBER = 100  # characters; Python refuses to convert far longer ones
_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(
    rf"""
    (?P<minus> (?<![\w)]) - )?  # The dash of 3-4 is no sign.
    [$€£]?
    (?P<numerator> {_DECIMAL} )
    (?: [ ]?/[ ]? (?P<denominator> -?(?:{_DECIMAL}) ) )?
    """,
    re.VERBOSE,
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}")
_LATEX_TEXT = re.compile(r"\\text\{([^{}]*)\}")
_PLAIN_SPELLINGS = {"\N{MINUS SIGN}": "-", "{,}": ",", "\\$": "$", "\\%": "%", "\\!": "", "\\,": ""}
_ALGEBRA = re.compile(r"[\\^*+√π]|\d[a-z]\b")  # as in 2\pi or 2x, which are not the number 2


def last_block(text: str, start: str, end: str) -> str | None:
    """What lies between the last `end` and the `start` before it."""
    before, has_end, _ = text.rpartition(end)
    _, has_start, inside = before.rpartition(start)
    return inside if has_start and has_end else None


def marked_answer(text: str) -> str | None:
    """What the last \\boxed{} holds, or else the line after the last `####`."""
    if _BOX in text:
        inside = text.rpartition(_BOX)[2]
        depth = 1
        for index, character in enumerate(inside):
            depth += {"{": 1, "}": -1}.get(character, 0)
            if not depth:
                return inside[:index]
    if _GSM8K_MARK in text:
        return text.rpartition(_GSM8K_MARK)[2].strip().partition("\n")[0]
    return None


def last_number(text: str) -> str | None:
    numbers = [match.group() for match in _NUMBER.finditer(_plain(text))]
    return numbers[-1] if numbers else None


def is_same_answer(guess: str, truth: str) -> bool:
    """Numbers are compared by their exact values, and anything else as text without spaces or case."""
    value = value_of(truth)
    beside_the_number = _NUMBER.sub("", _plain(truth).rpartition("=")[2]).strip(" \n+$%.")
    if value is not None and not beside_the_number:
        return value_of(guess) == value
    return _squeezed(guess) == _squeezed(truth)


def value_of(answer: str) -> Fraction | None:
    """The value of an answer that holds one number, perhaps among words, or after an equals sign."""
    answer = _plain(answer).rpartition("=")[2].strip().removeprefix("+")
    matches = list(_NUMBER.finditer(answer))
    if len(matches) != 1 or _ALGEBRA.search(answer) or len(matches[0].group()) > _LONGEST_NUMBER:
        return None
    numerator = Fraction(matches[0]["numerator"].replace(",", ""))
    denominator = Fraction((matches[0]["denominator"] or "1").replace(",", ""))
    if not denominator:
        return None
    sign = -1 if matches[0]["minus"] else 1
    return sign * numerator / denominator


def _plain(text: str) -> str:
    """Spells numbers without LaTeX or Markdown."""
    for spelling, plain in _PLAIN_SPELLINGS.items():
        text = text.replace(spelling, plain)
    text = _LATEX_TEXT.sub(r" \1", text.replace("**", ""))
    return _LATEX_FRACTION.sub(r"\1/\2", text)


def _squeezed(answer: str) -> str:
    return "".join(_plain(answer).split()).strip("$.").casefold()
