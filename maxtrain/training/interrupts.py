"""Turns Ctrl-C and SIGTERM into a request that the loop can honour between steps."""

import signal
import threading
from typing import Any, Self

from maxtrain.runtime import process


class StopRequests:
    def __init__(self) -> None:
        self._received = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other thread may set handlers
            self._previous = {
                number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)
            }
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def signal_received(self) -> int:
        """The signal that any process has received, or 0. All processes must ask together."""
        return max(process.gather(self._received))

    def _note(self, number: int, frame: object) -> None:
        if self._received == number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self._received = number
