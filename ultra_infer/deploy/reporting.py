"""Any task's result as plain data."""

from typing import Any

import numpy as np
from PIL import Image


def as_dict(result: Any) -> dict[str, Any]:
    if isinstance(result, Image.Image):
        return {"width": result.width, "height": result.height}
    return {"embedding": result.tolist()} if isinstance(result, np.ndarray) else dict(result.to_dict())
