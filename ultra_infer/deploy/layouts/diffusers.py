from ultra_infer.core.cache import Cache
from ultra_infer.deploy.layouts.source import Source
from ultra_infer.models.folder import ModelFolder


def recognise(folder: ModelFolder, precision: str | None, cache: Cache) -> Source | None:
    return None
