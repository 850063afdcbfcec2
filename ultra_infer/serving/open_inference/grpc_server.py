"""Serving the protocol over gRPC, on the event loop of the HTTP server and under the same key and limits."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from ultra_infer.base.errors import ConfigError
from ultra_infer.serving.errors import CLIENT_HUNG_UP, RequestError, as_request_error
from ultra_infer.serving.exchange import Exchange
from ultra_infer.serving.open_inference.grpc_messages import message_class
from ultra_infer.serving.open_inference.grpc_methods import METHODS
from ultra_infer.serving.request_ids import REQUEST_ID_HEADER, choose_request_id, logging_for
from ultra_infer.serving.service import ModelService

_SERVICE_NAME = "inference.GRPCInferenceService"
_PROBES = ("ServerLive", "ServerReady")
_LARGEST_MESSAGE_BYTES = 2**31 - 1
_MESSAGE_SECONDS = 300
_SECONDS_BETWEEN_CHECKS = 0.05
_SECONDS_FOR_LAST_REPLIES = 5

_CODE_BY_STATUS = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}


class GrpcServer:
    """Listens on an address as soon as it is made, and answers from `start` on. It must be made in the event loop."""

    def __init__(self, service: ModelService, address: str) -> None:
        self._service = service
        self._unanswered_requests = 0
        options = {
            "grpc.max_receive_message_length": min(service.max_body_bytes, _LARGEST_MESSAGE_BYTES),
            "grpc.so_reuseport": 0,  # Else a second server on the same port would get half of the clients.
        }
        # Each method is registered as taking a stream, so that the key is checked before a message is read.
        handlers = {name: grpc.stream_unary_rpc_method_handler(partial(self._answer_call, name)) for name in METHODS}
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._answer_stream)
        service_handler = grpc.method_handlers_generic_handler(_SERVICE_NAME, handlers)
        self._server = grpc.aio.server(handlers=[service_handler], options=list(options.items()))
        try:
            self.port: int = self._server.add_insecure_port(address)
        except RuntimeError:
            raise ConfigError(f"cannot listen on {address} for gRPC. Change --host or --grpc-port.") from None

    async def start(self) -> None:
        await self._server.start()

    async def stop(self) -> None:
        """Answer the requests that have arrived, and then close the connections, even those of open streams."""
        while self._unanswered_requests:
            await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)
        await self._server.stop(_SECONDS_FOR_LAST_REPLIES)

    async def _answer_call(self, method: str, messages: object, context: Any) -> bytes:
        with logging_for(await _send_request_id(context)):
            try:
                with self._counted(method) as exchange:
                    if method not in _PROBES:
                        self._check_api_key(context)
                    request = self._parse(exchange, method, await self._read_in_time(context))
                    response = await self._run(exchange, method, request)
                    return bytes(response.SerializeToString())
            except RequestError as error:
                code, message = _CODE_BY_STATUS.get(error.status, grpc.StatusCode.INTERNAL), str(error)
        await context.abort(code, message)
        raise AssertionError("abort always raises")

    async def _answer_stream(self, messages: object, context: Any) -> None:
        """Answer each request of a stream in turn. One that fails gets its error, and the stream goes on."""
        with logging_for(await _send_request_id(context)):
            try:
                self._check_api_key(context)
            except RequestError as error:
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))
            while (data := await context.read()) is not grpc.aio.EOF:
                await context.write(await self._answer_in_stream(data))

    async def _answer_in_stream(self, data: bytes) -> bytes:
        response = message_class("ModelStreamInferResponse")()
        try:
            with self._counted("ModelStreamInfer") as exchange:
                request = self._parse(exchange, "ModelInfer", data)
                response.infer_response.id = request.id
                response.infer_response.CopyFrom(await self._run(exchange, "ModelInfer", request))
        except RequestError as error:
            response.error_message = str(error)
        return bytes(response.SerializeToString())

    @contextmanager
    def _counted(self, method: str) -> Iterator[Exchange]:
        """Yield a request's state, and record its outcome. Any error leaves the block as a `RequestError`."""
        exchange = Exchange(self._service)
        start = time.perf_counter()
        status = CLIENT_HUNG_UP
        try:
            with exchange.cleanup:
                yield exchange
            status = 200
        except Exception as error:
            failure = as_request_error(error)
            status = failure.status
            error.__traceback__ = None  # Its frames hold the tensors in a reference cycle.
            raise RequestError(status, str(failure)) from None
        finally:
            seconds = time.perf_counter() - start
            self._service.metrics.record_request(exchange.model_name, f"grpc_{method}", status, seconds)

    def _check_api_key(self, context: Any) -> None:
        self._service.access.check_api_key(_header(context, "authorization"))

    async def _read_in_time(self, context: Any) -> bytes:
        """Return a call's one message. gRPC does not show how much of it has come, so its deadline is fixed."""
        try:
            async with asyncio.timeout(_MESSAGE_SECONDS):
                data = await context.read()
        except TimeoutError:
            raise RequestError(408, "the message arrives too slowly") from None
        if not isinstance(data, bytes):
            raise RequestError(400, "the call has no message")
        return data

    def _parse(self, exchange: Exchange, method: str, data: bytes) -> Any:
        exchange.cleanup.callback(exchange.release_memory)
        exchange.reserve_memory(len(data), self._service.max_body_bytes)
        try:
            return message_class(f"{method}Request").FromString(data)
        except DecodeError:
            raise RequestError(400, f"the message is not a valid {method}Request") from None

    async def _run(self, exchange: Exchange, method: str, request: Any) -> Any:
        self._unanswered_requests += 1
        try:
            return message_class(f"{method}Response")(**await METHODS[method](exchange, request))
        finally:
            self._unanswered_requests -= 1


async def _send_request_id(context: Any) -> str:
    request_id = choose_request_id(_header(context, REQUEST_ID_HEADER))
    await context.send_initial_metadata([(REQUEST_ID_HEADER, request_id)])
    return request_id


def _header(context: Any, name: str) -> str:
    return next((str(value) for key, value in context.invocation_metadata() or () if key == name), "")
