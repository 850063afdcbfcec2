"""Running the server's front end in this process, with uvicorn, until a signal asks it to stop."""

import math
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress

import uvicorn

from ultra_infer.base.errors import ConfigError
from ultra_infer.runtime.verifying.verdict import with_verdict
from ultra_infer.serving.app import create_app
from ultra_infer.serving.connections import DeadlineProtocol
from ultra_infer.serving.served_model import ServedModel
from ultra_infer.serving.service import ModelService

_KEEP_ALIVE_SECONDS = 75
"""This is longer than the idle time of common clients and load balancers, so that they are the ones to close."""
_MAX_PENDING_CONNECTIONS = 2048
_LEAST_SECONDS_TO_STOP = 30


def serve(service: ModelService, host: str, port: int, grpc_port: int | None, report: Callable[[str], object]) -> None:
    """Load the models and serve them until SIGTERM or Ctrl-C. `report` gets each line of status.

    The server listens while the models load, so that a probe can tell a server that is loading from one that is dead.
    """
    with listen(host, port) as listener, closing(service):
        url = server_url(host, listener.getsockname()[1])
        front_end = _FrontEnd(service, None if grpc_port is None else _address(host, grpc_port))
        try:
            with until_signal():
                bound_grpc_port = front_end.start(listener)
                report(f"Listening on {url}")
                if bound_grpc_port:
                    report(f"Listening for gRPC on {_address(host, bound_grpc_port)}")
                service.load()
                for model in service.loaded_models():
                    report(_status_line(model))
                report("Ready")
                front_end.stopped.wait()
        finally:
            # The requests that were accepted are answered before the models are closed.
            service.begin_stopping()
            front_end.stop()


class _FrontEnd(uvicorn.Server):
    """The HTTP server, in a thread of its own. Its event loop answers gRPC too."""

    def __init__(self, service: ModelService, grpc_address: str | None) -> None:
        config = uvicorn.Config(
            create_app(service),
            http=DeadlineProtocol,
            ws="none",
            log_level="error",
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=math.ceil(max(service.longest_timeout, _LEAST_SECONDS_TO_STOP)),
        )
        super().__init__(config)
        self.stopped = threading.Event()
        self._service = service
        self._grpc_address = grpc_address
        self._grpc_port: Future[int | None] = Future()

    def start(self, listener: socket.socket) -> int | None:
        """Start the thread, and return the port of gRPC if that is served."""
        threading.Thread(target=self._run_until_stopped, args=(listener,), name="front end", daemon=True).start()
        return self._grpc_port.result()

    def stop(self) -> None:
        """Take no more connections, and wait for the requests that are under way."""
        self.should_exit = True
        self.stopped.wait()

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        if self._grpc_address is None:
            self._grpc_port.set_result(None)
            await super().serve(sockets)
            return

        from ultra_infer.serving.open_inference.grpc_server import GrpcServer

        grpc_server = GrpcServer(self._service, self._grpc_address)
        await grpc_server.start()
        self._grpc_port.set_result(grpc_server.port)
        try:
            await super().serve(sockets)
        finally:
            await grpc_server.stop()

    def _run_until_stopped(self, listener: socket.socket) -> None:
        try:
            self.run([listener])
        except Exception as error:
            if self._grpc_port.done():
                raise
            self._grpc_port.set_exception(error)
        finally:
            self.stopped.set()


def _status_line(model: ServedModel) -> str:
    status = model.status
    line = f"{model.name}: {model.facts.task} with {status.backend} on {status.device}, {status.precision}"
    return with_verdict(line, status.verification)


@contextmanager
def until_signal() -> Iterator[None]:
    """Run the block until SIGTERM or Ctrl-C, and then go on after it.

    A second SIGTERM is ignored, so only Ctrl-C can cut the shutdown short.
    """

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    with suppress(KeyboardInterrupt):
        yield


def listen(host: str, port: int) -> socket.socket:
    """Return a socket that listens on this address. Port 0 takes any free port."""
    family = socket.AF_INET6 if _is_ipv6(host) else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_MAX_PENDING_CONNECTIONS)
    except (OSError, TypeError) as error:
        raise ConfigError(f"cannot listen on {server_url(host, port)}: {error}. Change --host or --port.") from None
    # Connections inherit this. Without it, a reply's body waits for the acknowledgement of its header.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def server_url(host: str, port: int) -> str:
    """Return the URL of a server at this address."""
    return f"http://{_address(host, port)}"


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if _is_ipv6(host) else f"{host}:{port}"


def _is_ipv6(host: str) -> bool:
    return ":" in host
