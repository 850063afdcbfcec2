"""The command `ultra-infer serve`, which starts the server in this process or on Ray Serve."""

import os
from functools import partial
from typing import Annotated

import typer

from ultra_infer.base.errors import ConfigError
from ultra_infer.base.extras import require
from ultra_infer.cli import flags
from ultra_infer.cli.console import status
from ultra_infer.cli.overrides import overrides_from_flags
from ultra_infer.serving.api_key import API_KEY_VARIABLE, validate_api_key


def serve(
    configs: Annotated[list[str], typer.Argument(help="YAML files, hub ids, folders or models.", metavar="CONFIG...")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    api_key: Annotated[str | None, typer.Option(help=f"Require this key. {API_KEY_VARIABLE} sets it too.")] = None,
    grpc_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Also serve the Open Inference Protocol over gRPC here.")
    ] = None,
    cors: Annotated[
        list[str] | None, typer.Option(metavar="ORIGIN", help="Let pages from this site call the server; * is any.")
    ] = None,
    model_control: Annotated[
        bool, typer.Option("--model-control", help="Let clients reload and unload these models.")
    ] = False,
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
    """Serve models in the Open Inference Protocol and OpenAI's API, with a page on which to try them."""
    from ultra_infer.deploy.description import describe

    if replicas and ray is None:
        raise ConfigError("--replicas needs --ray. To run them on this machine, add --ray local.")
    if ray is not None and grpc_port is not None:
        raise ConfigError("--grpc-port does not work with --ray, whose proxy passes on only HTTP to these models")
    if ray is not None and model_control:
        raise ConfigError("--model-control does not work with --ray, where a request reaches only one replica")
    require("serve", "starlette", "uvicorn", "prometheus_client")
    if grpc_port is not None:
        require("grpc", "grpc")
    from ultra_infer.serving.access import AccessPolicy, is_loopback, parse_origin
    from ultra_infer.serving.model_slot import ServedSource

    cors_origins = tuple(map(parse_origin, cors or ()))
    if api_key is None:
        api_key = os.environ.get(API_KEY_VARIABLE)
    api_key = validate_api_key(api_key)

    sources = []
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
        sources.append(ServedSource(describe(source, overrides), read_again=partial(describe, source, overrides)))

    if api_key is None and not is_loopback(host):
        status(f"warning: anyone who can reach {host} can use these models. Set {API_KEY_VARIABLE} to require a key.")

    if ray is None:
        from ultra_infer.serving import server
        from ultra_infer.serving.service import ModelService

        access = AccessPolicy(api_key, cors_origins, is_loopback(host), model_control)
        server.serve(ModelService(sources, access), host, port, grpc_port, report=status)
    else:
        from ultra_infer.serving import ray_serve

        descriptions = [source.description for source in sources]
        ray_serve.serve(descriptions, api_key, ray, replicas or 1, host, port, tell=status, cors_origins=cors_origins)
