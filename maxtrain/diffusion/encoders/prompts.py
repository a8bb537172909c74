"""What happens to a prompt before it is encoded."""

import html
import textwrap

from absl import logging


class CutNotice:
    """Tells of the first prompt that is cut, and of no other."""

    def __init__(self, consequence: str = "max_sequence_length keeps only {length}") -> None:
        self._consequence = consequence
        self._is_given = False

    def check(self, prompt: str, tokens: int, length: int) -> None:
        if tokens <= length or self._is_given:
            return
        self._is_given = True
        logging.warning(
            "%r has %d tokens, and %s. Other long prompts are cut too.",
            textwrap.shorten(prompt, 60, placeholder="..."),
            tokens,
            self._consequence.format(length=length),
        )


def clean_for_wan(prompt: str) -> str:
    """Mends quotes, full-width letters and wrong encodings; undoes HTML escapes; collapses spaces."""
    try:
        import ftfy
    except ImportError:
        if not prompt.isascii():  # diffusers goes on without it too.
            logging.log_first_n(
                logging.WARNING,
                "WAN was trained on prompts that ftfy had mended, and it is not installed, so %r may be "
                "encoded differently. Run: pip install 'maxtrain[diffusion]'",
                1,
                textwrap.shorten(prompt, 60, placeholder="..."),
            )
    else:
        prompt = ftfy.fix_text(prompt)
    return " ".join(html.unescape(html.unescape(prompt)).split())
