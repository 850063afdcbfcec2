"""Reading a request's body as a multipart form, as `curl -F` and browsers send it."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass

from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from ultra_infer.serving.errors import RequestError

_MAX_FIELDS = 64


@dataclass(frozen=True)
class UploadForm:
    """A form with at most one file."""

    fields: dict[str, str | list[str]]
    """The texts by name. A name that ends in [] has a list, and is given without that ending."""
    files: dict[str, bytes]


async def parse_form(headers: Headers, body: bytes) -> UploadForm:
    """Return the parts of a body that has been read, or raise a 4xx that says what is wrong with it."""
    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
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
            form.files[name] = await value.read()
        elif name.endswith("[]"):
            form.fields[name.removesuffix("[]")] = [str(text) for text in parts.getlist(name)]
        elif value:
            form.fields[name] = value
    await parts.close()
    return form
