"""What happens to a prompt before it is encoded."""

import textwrap

from absl import logging


def report_cut(prompt: str, tokens: int, length: int) -> None:
    logging.log_first_n(
        logging.WARNING,
        "%r has %d tokens, and is cut to max_sequence_length=%d. This is said only once.",
        1,
        textwrap.shorten(prompt, 60, placeholder="..."),
        tokens,
        length,
    )
