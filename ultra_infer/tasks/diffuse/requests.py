"""Reading what to draw from a command's arguments, a batch job's rows and a request's body."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import Field

from ultra_infer.base.settings import StrictModel
from ultra_infer.ir.arrays import read_array
from ultra_infer.tasks.items import Item, ItemReader
from ultra_infer.tasks.readers import RowPrompt, TextReader


class DiffusionColumns(StrictModel):
    """The columns of a batch job's row. `noise` names a file with an array in it."""

    prompt: RowPrompt | None = None
    seed: int | None = None
    noise: str | None = None
    steps: pydantic.PositiveInt | None = None


class PictureRequest(pydantic.BaseModel):
    """The body of a request for a picture."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True)

    prompt: str | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    steps: Annotated[int, Field(ge=1, le=1000)] | None = None


class DiffusionReader(ItemReader):
    """An item is a prompt, which may be absent. Its arguments are the keywords of `Diffuser.predict`."""

    columns = DiffusionColumns
    file_columns = ("noise",)
    text_columns = ("prompt",)
    request_schema = PictureRequest
    needs_input = False

    def from_arguments(self, arguments: Sequence[str]) -> list[Item]:
        return TextReader().from_arguments(arguments or [""])

    def from_row(self, row: Mapping[str, Any], base: Path) -> Item:
        noise = read_array(base / row["noise"]) if row.get("noise") else None
        return Item(row.get("prompt"), arguments={"seed": row.get("seed"), "steps": row.get("steps"), "noise": noise})

    def from_request(self, fields: Mapping[str, Any]) -> Item:
        return Item(fields["prompt"], arguments={"seed": fields["seed"], "steps": fields["steps"]})
