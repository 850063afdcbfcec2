"""This module defines the settings that a user can give under `backend_options["openvino"]`."""

from typing import Literal

import pydantic


class OpenVinoSettings(pydantic.BaseModel):
    """The settings of the `openvino` backend."""

    num_streams: int | None = pydantic.Field(None, ge=-1, le=1024)
    """How many calls run at once, each on its share of the threads. -1 leaves it to the engine."""
    hint: Literal["UNDEFINED", "LATENCY", "THROUGHPUT", "CUMULATIVE_THROUGHPUT"] = "LATENCY"
    """What the engine should favour. It may be written in lower case."""
    paged_attention: bool = True
    """Whether a decoder on the CPU keeps its KV cache in pages. If not, it is kept in the engine's variables."""

    @pydantic.field_validator("hint", mode="before")
    @classmethod
    def _to_upper_case(cls, value: object) -> str:
        return str(value).upper()
