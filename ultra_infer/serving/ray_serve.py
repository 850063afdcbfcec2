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
from ultra_infer.serving import API_KEY_VARIABLE, checked_key
from ultra_infer.serving.app import create_app
from ultra_infer.serving.server import listen, until_signal, url_of
from ultra_infer.serving.service import Service, by_name
from ultra_infer.tools.cluster import Needs, connected, for_workers

NAME = "ultra-infer"
_RUNNING = 64
"""An allowance for the requests that a model runs, beside those that wait for it."""
_DRAIN_SECONDS = 600


class _Arguments(StrictModel):
    configs: list[str] = Field(min_length=1)
    replicas: PositiveInt = 1


def build(arguments: Mapping[str, Any]) -> Any:
    """The application builder that a Ray Serve config file names."""
    given = parse_settings(_Arguments, arguments, ("args",))
    descriptions, needs = for_workers([describe(config, {}) for config in given.configs])
    return _application(descriptions, needs, given.replicas, checked_key(os.environ.get(API_KEY_VARIABLE)))


def serve(
    descriptions: Sequence[Description],
    api_key: str | None,
    address: str,
    replicas: int,
    host: str,
    port: int,
    tell: Callable[[str], object],
) -> None:
    descriptions, needs = for_workers(list(by_name(descriptions).values()))
    if address == "local":
        with listen(host, port) as free:
            port = free.getsockname()[1]
    with until_signal(), connected(address, needs, replicas), until_signal():  # Ray has set a handler of its own.
        from ray import serve as ray_serve

        ray_serve.start(http_options={"host": host, "port": port})
        try:
            try:
                ray_serve.run(_application(descriptions, needs, replicas, api_key), name=NAME)
            except RuntimeError as error:
                raise ModelError(f"Ray Serve could not start the replicas: {error}") from error
            tell(f"Listening on {url_of(host, port)}, with {replicas} replicas on Ray Serve")
            tell("Ready")
            threading.Event().wait()
        finally:
            ray_serve.delete(NAME)


def _application(descriptions: Sequence[Description], needs: Needs, replicas: int, api_key: str | None) -> Any:
    from ray import serve as ray_serve

    def replica_app() -> Starlette:
        return _loading_app(descriptions, api_key)

    # A replica takes all that its own queues can hold, so that they batch and refuse as they do without Ray.
    room = sum(one.settings.serve.max_queue + _RUNNING for one in by_name(descriptions).values())
    deployment = ray_serve.deployment(
        name="models",
        num_replicas=replicas,
        ray_actor_options=needs.as_options(),
        max_ongoing_requests=room,
        max_queued_requests=room,
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        logging_config={"enable_access_log": False},
    )
    return deployment(ray_serve.ingress(replica_app)(type("Replica", (), {}))).bind()


def _loading_app(descriptions: Sequence[Description], api_key: str | None) -> Starlette:
    """Ray sends a replica nothing until this has returned, which is after the warm-up."""
    service = Service(descriptions, api_key)
    service.load()

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        with closing(service):
            yield

    return create_app(service, lifespan)
