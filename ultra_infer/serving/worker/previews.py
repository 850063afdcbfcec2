"""A result in the forms that the page shows: as data, as text, and drawn."""

import base64
import io
from typing import Any

from PIL import Image

from ultra_infer.tasks.items import Item
from ultra_infer.tasks.results import as_png, has_method
from ultra_infer.tasks.task import Task

_LONGEST_SIDE = 1600
_JPEG_QUALITY = 90


def preview_of(task: Task[Any, Any], item: Item, result: Any) -> dict[str, Any]:
    """Return a result's JSON, its text, and its picture as a data URL if it has one."""
    return {
        "result": task.result_as_json(result),
        "text": "" if isinstance(result, Image.Image) else task.result_as_text(result),
        "picture": _picture_url(task, item, result),
    }


def _picture_url(task: Task[Any, Any], item: Item, result: Any) -> str | None:
    if isinstance(result, Image.Image):
        return _data_url("image/png", as_png(result))
    can_draw = has_method(result, "draw") or type(task).draw is not Task.draw
    drawing = task.draw(result, task.decode_item(item.value)) if can_draw else None
    if drawing is None:
        return None

    drawing = drawing.convert("RGB")
    drawing.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    file = io.BytesIO()
    drawing.save(file, "JPEG", quality=_JPEG_QUALITY)
    return _data_url("image/jpeg", file.getvalue())


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
