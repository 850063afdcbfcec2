"""The handlers under /v1/models: what each model is, and its result for one item."""

import json
import time
from dataclasses import asdict, replace
from typing import Any

from starlette.responses import Response

from ultra_infer.media.documents import PageLimits
from ultra_infer.serving.context import RequestContext
from ultra_infer.serving.forms import is_form, is_json_type, parse_form
from ultra_infer.serving.replies import json_reply
from ultra_infer.serving.served_model import ServedModel
from ultra_infer.serving.worker.prediction_requests import Prediction
from ultra_infer.tasks.items import Body

_SERVER_START_TIME = int(time.time())


async def list_models(context: RequestContext) -> Response:
    """Reply with the models that are loaded."""
    models = [_describe_model(model) for model in context.service.loaded_models()]
    return json_reply({"object": "list", "data": models})


async def retrieve_model(context: RequestContext) -> Response:
    """Reply with one model's task, and what it runs on."""
    model = context.find_model(context.request.path_params["name"])
    return json_reply(_describe_model(model))


async def model_interface(context: RequestContext) -> Response:
    """Reply with what a model takes and gives, from which the page makes its form."""
    facts = context.find_model(context.request.path_params["name"]).facts
    return json_reply({"api": facts.api, **facts.interface})


async def predict(context: RequestContext) -> Response:
    """Reply with a task's result for the item in the body: as JSON, or as a PNG if the result is a picture."""
    return await _run_item(context, is_preview=False)


async def preview(context: RequestContext) -> Response:
    """Reply with the same result for the page: as data, as text, and drawn."""
    return await _run_item(context, is_preview=True)


async def _run_item(context: RequestContext, is_preview: bool) -> Response:
    """Run the item in the body. The query, and a form's other fields, hold options for this request alone."""
    request = context.request
    model = context.find_model(request.path_params["name"], api="predict")
    limits = model.limits

    data = await context.read_body(limits.max_body_bytes)
    body = Body(data, is_json_type(request.headers.get("content-type", "")), limits.max_tensor_bytes)
    page_limits = PageLimits(limits.max_pages, limits.max_document_pixels)
    prediction = Prediction(body, request.query_params.multi_items(), page_limits, is_preview)
    if is_form(request.headers):
        prediction = await _unpack_form(context, prediction)

    # The worker also reads the item and encodes the result, so that neither holds up the event loop.
    response: Response = await model.queue.submit(prediction)
    return response


async def _unpack_form(context: RequestContext, prediction: Prediction) -> Prediction:
    form = await parse_form(context.request.headers, prediction.body.data)
    fields = {name: value if isinstance(value, str) else json.dumps(value) for name, value in form.fields.items()}
    if not form.files:
        return replace(prediction, body=replace(prediction.body, data=b""), form_fields=fields)
    (file,) = form.files.values()
    body = replace(prediction.body, data=file.content, is_json=file.is_json)
    return replace(prediction, body=body, query=[*prediction.query, *fields.items()])


def _describe_model(model: ServedModel) -> dict[str, Any]:
    """Return OpenAI's model object, with the task and what it runs on added."""
    return {
        "id": model.name,
        "object": "model",
        "created": _SERVER_START_TIME,
        "owned_by": "ultra-infer",
        "task": model.facts.task,
        "ready": model.worker.is_ready,
        **asdict(model.status),
    }
