"""The `serve` key of a deployment."""

from ultra_infer.core.settings import StrictModel


class ServeSettings(StrictModel):
    pass
