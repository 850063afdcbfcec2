"""Reading a request's body as a multipart form, as `curl -F` and browsers send it."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass

from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from ultra_infer.serving.errors import RequestError

_MAX_FIELDS = 64


@dataclass(frozen=True)
class UploadedFile:
    """A form's file. Its name is the client's text, and is used for nothing."""

    content: bytes
    is_json: bool


@dataclass(frozen=True)
class UploadForm:
    """A form with at most one file."""

    fields: dict[str, str | list[str]]
    """The texts by name. A name that ends in [] has a list, and is given without that ending."""
    files: dict[str, UploadedFile]


def is_form(headers: Headers) -> bool:
    """Tell whether a request's body is a multipart form."""
    return headers.get("content-type", "").lower().startswith("multipart/form-data")


def is_json_type(content_type: str) -> bool:
    """Tell whether a Content-Type says that a body or a file is JSON."""
    return content_type.lower().startswith("application/json")


async def parse_form(headers: Headers, body: bytes) -> UploadForm:
    """Return the parts of a body that has been read, or raise a 4xx that says what is wrong with it."""
    if not is_form(headers):
        raise RequestError(415, "the body must be multipart/form-data. With curl, use -F file=@FILE -F model=NAME.")

    async def chunks() -> AsyncGenerator[bytes]:
        yield body

    parser = MultiPartParser(headers, chunks(), max_files=1, max_fields=_MAX_FIELDS)
    parser.spool_max_size = len(body)  # No upload is written to the disk.
    try:
        parts = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise RequestError(400, f"the body is not a valid form: {getattr(error, 'message', error)}") from None

    form = UploadForm({}, {})
    for name, value in parts.multi_items():
        if isinstance(value, UploadFile):
            content = await value.read()
            if content or value.filename:  # A browser sends a file field that was left empty, too.
                form.files[name] = UploadedFile(content, is_json_type(value.content_type or ""))
        elif name.endswith("[]"):
            form.fields[name.removesuffix("[]")] = [str(text) for text in parts.getlist(name)]
        elif value:
            form.fields[name] = value
    await parts.close()
    return form
