"""`backend_options["ascend"]`."""

from typing import Annotated, Literal, Self

import pydantic
from pydantic import PositiveInt

_Lower = pydantic.BeforeValidator(lambda value: str(value).lower())


class Settings(pydantic.BaseModel):
    runtime: Annotated[Literal["acl", "stub"], _Lower] = "acl"
    stub_run_mode: Annotated[Literal["host", "device"], _Lower] = "host"
    soc_version: str | None = None
    """The chip that atc compiles for; else the one in this machine."""
    batch_gears: list[PositiveInt] = pydantic.Field(default_factory=list)
    size_gears: list[tuple[PositiveInt, PositiveInt]] = pydantic.Field(default_factory=list)
    """Heights and widths."""
    dim_gears: list[list[PositiveInt]] = pydantic.Field(default_factory=list)
    """Each has a size for every dynamic dimension, in the order of the inputs."""
    atc_arguments: list[str] = pydantic.Field(default_factory=list)

    @pydantic.model_validator(mode="after")
    def _one_mode(self) -> Self:
        if sum(map(bool, (self.batch_gears, self.size_gears, self.dim_gears))) > 1:
            raise ValueError("a model has at most one of batch_gears, size_gears and dim_gears")
        return self
