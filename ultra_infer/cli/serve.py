"""The command `ultra-infer serve`, which starts the HTTP server in this process or on Ray Serve."""

import os
from typing import Annotated

import typer

from ultra_infer.base.errors import ConfigError
from ultra_infer.base.extras import require
from ultra_infer.cli import flags
from ultra_infer.cli.console import status
from ultra_infer.cli.overrides import overrides_from_flags
from ultra_infer.serving.api_key import API_KEY_VARIABLE, validate_api_key

_LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")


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
    verify: flags.Verify = None,
    fallback: flags.Fallback = None,
    trust_code: flags.TrustCode = False,
) -> None:
    """Serve models over HTTP, in the Open Inference Protocol and OpenAI's API."""
    from ultra_infer.deploy.description import describe

    if replicas and ray is None:
        raise ConfigError("--replicas needs --ray. To run them on this machine, add --ray local.")
    require("serve", "starlette", "uvicorn", "prometheus_client")
    if api_key is None:
        api_key = os.environ.get(API_KEY_VARIABLE)
    api_key = validate_api_key(api_key)

    descriptions = []
    for source in configs:
        overrides = overrides_from_flags(
            source,
            backend=backend,
            device=device,
            precision=precision,
            threads=threads,
            backend_options=backend_option,
            no_rebuild=no_rebuild,
            verify=verify,
            fallback=fallback,
            trust_code=trust_code,
        )
        descriptions.append(describe(source, overrides))

    if api_key is None and host not in _LOOPBACK_HOSTS:
        status(f"warning: anyone who can reach {host} can use these models. Set {API_KEY_VARIABLE} to require a key.")

    if ray is None:
        from ultra_infer.serving import server
        from ultra_infer.serving.service import ModelService

        server.serve(ModelService(descriptions, api_key), host, port, report=status)
    else:
        from ultra_infer.serving import ray_serve

        ray_serve.serve(descriptions, api_key, address=ray, replicas=replicas or 1, host=host, port=port, tell=status)
