"""Triton's extension for listing, loading and unloading models. It knows only those that the server started with."""

import asyncio
from collections.abc import Iterable
from typing import Any

from ultra_infer.serving.errors import RequestError
from ultra_infer.serving.exchange import Exchange
from ultra_infer.serving.open_inference.metadata import MODEL_VERSION
from ultra_infer.serving.supervisor import first_line_of

_PARAMETERS_WITHOUT_EFFECT = {"unload_dependents"}
"""A pipeline's models live in its own worker, so nothing depends on another deployment."""


def list_repository(exchange: Exchange, only_ready: bool) -> list[dict[str, Any]]:
    """Return each deployment's name and state."""
    exchange.service.access.check_model_control()
    entries = []
    for slot in exchange.service.slots.values():
        state, reason = slot.state()
        if state == "READY" or not only_ready:
            entries.append({"name": slot.name, "version": MODEL_VERSION, "state": state, "reason": reason})
    return entries


async def load_model(exchange: Exchange, name: str, parameters: Iterable[str]) -> None:
    """Load a deployment as its files are now, and return once it serves. A client that hangs up does not stop that."""
    exchange.service.access.check_model_control()
    _check_parameters(parameters)
    slot = exchange.find_slot(name)
    try:
        await asyncio.to_thread(slot.reload)
    except Exception as error:
        exchange.service.check_not_stopping()
        outcome = "was not reloaded, and serves as before" if slot.model else "was not loaded"
        raise RequestError(400, f"{slot.name} {outcome}: {first_line_of(error)}", "load_failed") from None


async def unload_model(exchange: Exchange, name: str, parameters: Iterable[str]) -> None:
    """Stop serving a deployment. The requests that it has accepted are still answered."""
    exchange.service.access.check_model_control()
    _check_parameters(parameters)
    await asyncio.to_thread(exchange.find_slot(name).unload)


def _check_parameters(names: Iterable[str]) -> None:
    """Refuse a config or files that a client sends, since those could run any code on the server."""
    for name in set(names) - _PARAMETERS_WITHOUT_EFFECT:
        message = f"the parameter {name!r:.80} is not taken. A model is loaded only from the server's own files."
        raise RequestError(400, message, "unsupported_parameter")
