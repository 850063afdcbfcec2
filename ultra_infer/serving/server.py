"""Running the server in this process, with uvicorn, until a signal asks it to stop."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import uvicorn

from ultra_infer.base.errors import ConfigError
from ultra_infer.runtime.verifying.verdict import with_verdict
from ultra_infer.serving.app import create_app
from ultra_infer.serving.service import ModelService

_KEEP_ALIVE_SECONDS = 75
"""This is longer than the idle time of common clients and load balancers, so that they are the ones to close."""
_MAX_PENDING_CONNECTIONS = 2048


def serve(service: ModelService, host: str, port: int, report: Callable[[str], object]) -> None:
    """Load the models and serve them until SIGTERM or Ctrl-C. `report` gets each line of status.

    The server listens while the models load, so that a probe can tell a server that is loading from one that is dead.
    """
    config = uvicorn.Config(
        create_app(service), log_level="error", access_log=False, ws="none", timeout_keep_alive=_KEEP_ALIVE_SECONDS
    )
    server = uvicorn.Server(config)
    server_stopped = threading.Event()

    def run_server(listener: socket.socket) -> None:
        try:
            server.run([listener])
        finally:
            server_stopped.set()

    with listen(host, port) as listener, closing(service):
        url = server_url(host, listener.getsockname()[1])
        threading.Thread(target=run_server, args=(listener,), name="http", daemon=True).start()
        try:
            with until_signal():
                report(f"Listening on {url}")
                service.load()
                for name, model in service.models.items():
                    task = model.task
                    line = f"{name}: {task.task} with {task.backend_name} on {task.device}, {task.precision}"
                    report(with_verdict(line, task.verification))
                report("Ready")
                server_stopped.wait()
        finally:
            # The requests that were accepted are answered before the models are closed.
            service.stopping = True
            server.should_exit = True
            server_stopped.wait()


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
    if _is_ipv6(host):
        return f"http://[{host}]:{port}"
    return f"http://{host}:{port}"


def _is_ipv6(host: str) -> bool:
    return ":" in host
