"""Serving in this process, until a signal asks it to stop."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import uvicorn

from ultra_infer.base.errors import ConfigError
from ultra_infer.serving.app import create_app
from ultra_infer.serving.service import Service

_KEEP_ALIVE_SECONDS = 75
"""Longer than the idle time of common clients and load balancers, so that they are the ones to close."""


def serve(service: Service, host: str, port: int, tell: Callable[[str], object]) -> None:
    """It listens at once, so that a probe can tell a server that is loading from one that is dead."""
    config = uvicorn.Config(
        create_app(service), log_level="error", access_log=False, ws="none", timeout_keep_alive=_KEEP_ALIVE_SECONDS
    )
    server, ended = uvicorn.Server(config), threading.Event()

    def run() -> None:
        try:
            server.run([listener])
        finally:
            ended.set()

    with listen(host, port) as listener, closing(service):
        url = url_of(host, listener.getsockname()[1])
        threading.Thread(target=run, name="http", daemon=True).start()
        try:
            with until_signal():
                tell(f"Listening on {url}")
                service.load()
                for name, model in service.models.items():
                    task = model.task
                    tell(f"{name}: {task.task} with {task.backend_name} on {task.device}, {task.precision}")
                tell("Ready")
                ended.wait()
        finally:
            service.stopping = server.should_exit = True
            ended.wait()


@contextmanager
def until_signal() -> Iterator[None]:
    """SIGTERM or Ctrl-C leaves the block. After that only Ctrl-C cuts the stopping short."""

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, stop)
    with suppress(KeyboardInterrupt):
        yield


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        raise ConfigError(f"cannot listen on {url_of(host, port)}: {error}. Change --host or --port.") from None
    # Connections inherit this. Without it, a reply's body waits for the acknowledgement of its header.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
