"""The page at `/`. Its files hold nothing of any model, so they need no key; its script sends one with each request."""

from importlib.resources import files
from pathlib import PurePosixPath

from starlette.responses import Response

from ultra_infer.serving.context import RequestContext
from ultra_infer.serving.errors import RequestError

_FILES = {file.name: file for file in files(__package__).joinpath("static").iterdir()}
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # The browser then runs no script but ours, fetches nothing from another host, and lets no other site frame it.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data: blob:; media-src blob:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


async def page(context: RequestContext) -> Response:
    """Reply with the page, or with one of the files that it loads."""
    name = context.request.path_params.get("file", "index.html")
    if name not in _FILES:
        raise RequestError(404, f"the page has no file {name!r:.200}")
    return Response(
        _FILES[name].read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES.get(PurePosixPath(name).suffix)
    )
