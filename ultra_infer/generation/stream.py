"""An answer as it is being made."""

import threading
from collections.abc import Callable, Generator, Iterator

from ultra_infer.generation.results import Generation, Stats

OnToken = Callable[[str], object] | None
OnStats = Callable[[Stats], object] | None


class Stream(Iterator[str]):
    """The text, piece by piece. `result` is set once it has ended."""

    def __init__(self, pieces: Generator[str, None, Generation], stop: threading.Event) -> None:
        self._pieces, self._stop = pieces, stop
        self.result: Generation | None = None

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.result = self.result or end.value
            raise StopIteration from None

    def stop(self) -> None:
        """From any thread: it ends at the next token, as cancelled."""
        self._stop.set()

    def close(self) -> None:
        self._pieces.close()

    def finish(self, on_token: OnToken = None, on_stats: OnStats = None) -> Generation:
        try:
            for piece in self:
                if on_token:
                    on_token(piece)
        finally:
            self.close()
        assert self.result is not None
        if on_stats:
            on_stats(self.result.stats)
        return self.result
