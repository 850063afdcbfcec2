"""Ending a streamed text at a stop string, without ever letting a part of that string through."""

from collections.abc import Sequence


class StopStringFilter:
    """Passes text on piece by piece, and holds back any end of it that could turn out to start a stop string."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stop_strings = stop_strings
        self._held_back = ""
        self.has_stopped = False
        """Whether a stop string has occurred."""

    def add(self, piece: str) -> str:
        """Take the next piece, and return the text that is now known to come before any stop string."""
        text = self._held_back + piece
        stop_starts = [text.find(stop) for stop in self._stop_strings if stop in text]
        if stop_starts:
            self.has_stopped = True
            self._held_back = ""
            return text[: min(stop_starts)]

        safe_length = self._safe_length(text)
        self._held_back = text[safe_length:]
        return text[:safe_length]

    def flush(self) -> str:
        """Return the text that was held back, now that no more will come."""
        text = self._held_back
        self._held_back = ""
        return text

    def _safe_length(self, text: str) -> int:
        """Return the first index from which the text is the start of a stop string, or else the text's length."""
        for index in range(len(text)):
            if any(stop.startswith(text[index:]) for stop in self._stop_strings):
                return index
        return len(text)
