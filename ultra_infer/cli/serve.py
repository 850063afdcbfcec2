"""`ultra-infer serve`."""

import os
from typing import Annotated

import typer

from ultra_infer.base.errors import ConfigError
from ultra_infer.base.extras import require
from ultra_infer.cli import flags
from ultra_infer.cli.console import status
from ultra_infer.serving import API_KEY_VARIABLE, checked_key

_LOOPBACK = ("127.0.0.1", "::1", "localhost")


def serve(
    configs: Annotated[list[str], typer.Argument(help="YAML files, hub ids, folders or models.", metavar="CONFIG...")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    api_key: Annotated[str | None, typer.Option(help=f"Require this key. {API_KEY_VARIABLE} sets it too.")] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Deploy on Ray Serve; local starts a Ray.")] = None,
    replicas: Annotated[int | None, typer.Option(min=1, help="With --ray: how many copies of the models.")] = None,
    backend: flags.Backend = None,
    device: flags.Device = None,
    precision: flags.Precision = None,
    threads: flags.Threads = None,
    backend_option: flags.BackendOption = None,
    no_rebuild: flags.NoRebuild = False,
    trust_code: flags.TrustCode = False,
) -> None:
    """Serve models over HTTP, in the Open Inference Protocol and OpenAI's API."""
    from ultra_infer.deploy.description import describe

    if replicas and ray is None:
        raise ConfigError("--replicas needs --ray. To run them on this machine, add --ray local.")
    require("serve", "starlette", "uvicorn", "prometheus_client")
    key = checked_key(os.environ.get(API_KEY_VARIABLE) if api_key is None else api_key)
    descriptions = [
        describe(
            one,
            flags.overrides(
                one, backend, device, precision, threads, backend_option, None, no_rebuild, trust_code=trust_code
            ),
        )
        for one in configs
    ]
    if key is None and host not in _LOOPBACK:
        status(f"warning: anyone who can reach {host} can use these models. Set {API_KEY_VARIABLE} to require a key.")
    if ray is None:
        from ultra_infer.serving import server
        from ultra_infer.serving.service import Service

        server.serve(Service(descriptions, key), host, port, status)
    else:
        from ultra_infer.serving import ray_serve

        ray_serve.serve(descriptions, key, ray, replicas or 1, host, port, status)
