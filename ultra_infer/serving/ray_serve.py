"""The same server as a Ray Serve application, with a copy of every model in each replica."""

import os
import threading
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, closing
from typing import Any

from pydantic import Field, PositiveInt
from starlette.applications import Starlette

from ultra_infer.base.errors import ModelError
from ultra_infer.base.settings import StrictModel, parse_settings
from ultra_infer.deploy.description import Description, describe
from ultra_infer.serving.access import AccessPolicy, is_loopback, parse_origin
from ultra_infer.serving.api_key import API_KEY_VARIABLE, validate_api_key
from ultra_infer.serving.app import create_app
from ultra_infer.serving.model_slot import ServedSource
from ultra_infer.serving.server import listen, server_url, until_signal
from ultra_infer.serving.service import ModelService, descriptions_by_name
from ultra_infer.tools.cluster import LOCAL, WorkerResources, connected, for_workers

NAME = "ultra-infer"
"""The name of the Ray Serve application that `serve` deploys."""

_RUNNING_REQUESTS_PER_MODEL = 64
"""An allowance for the requests that a model runs, beside those that wait in its queue."""
_SHUTDOWN_SECONDS = 600
"""How long a replica that is stopping may take to finish its requests."""


class _BuilderArguments(StrictModel):
    """The `args` of the application in a Ray Serve config file."""

    configs: list[str] = Field(min_length=1)
    replicas: PositiveInt = 1
    cors: list[str] = Field(default_factory=list)


def build(arguments: Mapping[str, Any]) -> Any:
    """Return the application for a Ray Serve config file, which names this function as its builder."""
    settings = parse_settings(_BuilderArguments, arguments, ("args",))
    descriptions, needs = for_workers([describe(config, {}) for config in settings.configs])
    access = AccessPolicy(validate_api_key(os.environ.get(API_KEY_VARIABLE)), tuple(map(parse_origin, settings.cors)))
    return _bind_application(descriptions, needs, settings.replicas, access)


def serve(
    descriptions: Sequence[Description],
    api_key: str | None,
    address: str,
    replicas: int,
    host: str,
    port: int,
    tell: Callable[[str], object],
    cors_origins: Sequence[str] = (),
) -> None:
    """Deploy the models on Ray Serve, and remove them again at SIGTERM or Ctrl-C.

    `address` is that of a Ray cluster, or 'local' to start one. `tell` gets each line of status.
    """
    descriptions, needs = for_workers(list(descriptions_by_name(descriptions).values()))
    access = AccessPolicy(api_key, tuple(cors_origins), is_loopback(host))
    if address == LOCAL:
        port = _free_port(host, port)

    # Connecting to Ray replaces the handler of SIGTERM, so ours is set a second time.
    with until_signal(), connected(address, needs, replicas), until_signal():
        from ray import serve as ray_serve

        ray_serve.start(http_options={"host": host, "port": port})
        try:
            _start_replicas(descriptions, needs, replicas, access)
            tell(f"Listening on {server_url(host, port)}, with {replicas} replicas on Ray Serve")
            tell("Ready")
            threading.Event().wait()  # Only a signal ends this.
        finally:
            ray_serve.delete(NAME)


def _free_port(host: str, port: int) -> int:
    """Check that a port of this machine is free, and return it. For port 0, return any that is."""
    with listen(host, port) as listener:
        return int(listener.getsockname()[1])


def _start_replicas(
    descriptions: Sequence[Description], needs: WorkerResources, replicas: int, access: AccessPolicy
) -> None:
    from ray import serve as ray_serve

    try:
        ray_serve.run(_bind_application(descriptions, needs, replicas, access), name=NAME)
    except RuntimeError as error:
        raise ModelError(f"Ray Serve could not start the replicas: {error}") from error


def _bind_application(
    descriptions: Sequence[Description], needs: WorkerResources, replicas: int, access: AccessPolicy
) -> Any:
    """Return a Ray Serve application, each of whose replicas loads the models and serves our ASGI application."""
    from ray import serve as ray_serve

    def replica_app() -> Starlette:
        return _load_replica_app(descriptions, access)

    capacity = _replica_capacity(descriptions)
    as_deployment = ray_serve.deployment(
        name="models",
        num_replicas=replicas,
        ray_actor_options=needs.as_options(),
        max_ongoing_requests=capacity,
        max_queued_requests=capacity,
        graceful_shutdown_timeout_s=_SHUTDOWN_SECONDS,
        logging_config={"enable_access_log": False},
    )
    # `ingress` decorates a class. That one is empty, since the ASGI application does all the work.
    replica_class = ray_serve.ingress(replica_app)(type("Replica", (), {}))
    return as_deployment(replica_class).bind()


def _replica_capacity(descriptions: Sequence[Description]) -> int:
    """Return how many requests Ray may send a replica at once.

    That is all that its own queues can hold, so that they batch and refuse requests as they do without Ray.
    """
    return sum(
        description.settings.serve.max_queue + _RUNNING_REQUESTS_PER_MODEL
        for description in descriptions_by_name(descriptions).values()
    )


def _load_replica_app(descriptions: Sequence[Description], access: AccessPolicy) -> Starlette:
    """Load and warm up the models, and return their ASGI application. Ray sends a replica nothing until then."""
    service = ModelService([ServedSource(description) for description in descriptions], access)
    service.load()

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        with closing(service):
            yield

    return create_app(service, lifespan)
