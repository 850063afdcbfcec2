"""The route that reranks documents, in the form that Cohere's and Jina's clients use."""

import uuid
from typing import Annotated, Any

from pydantic import Field, PositiveInt
from starlette.responses import Response

from ultra_infer.serving.context import RequestContext
from ultra_infer.serving.fields import RequestFields
from ultra_infer.serving.replies import json_reply
from ultra_infer.tasks.items import Item


class RankedDocument(RequestFields):
    """A document as an object."""

    text: str


class RankingRequest(RequestFields):
    """A query, and the documents to sort by how well they answer it."""

    ignored_fields = ("priority",)
    neutral_values = {"rank_fields": (["text"],), "max_chunks_per_doc": (1,), "return_embeddings": (False,)}  # noqa: RUF012
    advice = {"max_tokens_per_doc": "Set the deployment's option max_length."}  # noqa: RUF012

    model: str | None = None
    """It may be left out if the server has one such model."""
    query: str
    documents: Annotated[list[str | RankedDocument], Field(max_length=10_000)]
    top_n: PositiveInt | None = None
    return_documents: bool = False


async def ranking(context: RequestContext) -> Response:
    """Reply with the documents' indexes and scores, best first."""
    request = RankingRequest.from_body(await context.read_body(context.service.max_body_bytes))
    model = context.find_model(request.model or context.only_model_of("ranking"), api="ranking")
    texts = [document if isinstance(document, str) else document.text for document in request.documents]
    item = Item({"query": request.query, "documents": texts, "top_k": request.top_n})
    result = await model.queue.submit(item, item_count=max(len(texts), 1))

    results: list[dict[str, Any]] = []
    for index, score in zip(result.indices, result.scores, strict=True):
        results.append({"index": index, "relevance_score": score})
        if request.return_documents:
            results[-1]["document"] = {"text": texts[index]}
    context.service.metrics.tokens.labels(model.name, "prompt").inc(result.token_count)
    usage = {"total_tokens": result.token_count}
    return json_reply({"id": uuid.uuid4().hex, "model": model.name, "results": results, "usage": usage})
