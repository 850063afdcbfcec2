"""The deadlines of an HTTP connection that uvicorn lacks, so that no slow client can hold one open for ever."""

import asyncio
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uvicorn.protocols.http.h11_impl import H11Protocol as AutoHTTPProtocol
else:  # This is the faster httptools if that is installed. Both have the members that are used here.
    from uvicorn.protocols.http.auto import AutoHTTPProtocol

_HEADER_SECONDS = 20
"""The time to the end of a request's headers: from connecting, or for a later request from its first byte."""
_BODY_SECONDS_WHEN_STOPPING = 5


class DeadlineProtocol(AutoHTTPProtocol):
    """Closes a connection whose headers do not end, or whose body does not when the server is stopping."""

    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._header_timer = self.loop.call_later(_HEADER_SECONDS, self.transport.close)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._has_request:
            self._cancel_header_timer()
        elif self._header_timer is None:
            self._header_timer = self.loop.call_later(_HEADER_SECONDS, self.transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_header_timer()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        super().shutdown()
        self.loop.call_later(_BODY_SECONDS_WHEN_STOPPING, self._abort_if_body_is_incomplete)

    @property
    def _has_request(self) -> bool:
        """Whether the headers of a request have come, and its reply is not complete."""
        return self.cycle is not None and not self.cycle.response_complete

    def _cancel_header_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None

    def _abort_if_body_is_incomplete(self) -> None:
        if self._has_request and self.cycle.more_body:
            self.transport.abort()
