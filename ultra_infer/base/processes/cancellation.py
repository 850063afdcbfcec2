"""A signal that the caller has lost interest in some work."""

import threading
from collections.abc import Callable


class Cancellation:
    """Any thread may cancel. The work either looks at `event` now and then, or leaves a callback."""

    def __init__(self) -> None:
        self.event = threading.Event()
        self._callback: Callable[[], object] | None = None

    def cancel(self) -> None:
        """Set the event, and call the callback."""
        self.event.set()
        callback = self._callback  # It is read once, since another thread may clear it.
        if callback:
            callback()

    def on_cancel(self, callback: Callable[[], object] | None) -> None:
        """Replace the callback. It is called at once if the work is cancelled already, and may be called twice."""
        self._callback = callback
        if callback and self.event.is_set():
            callback()
