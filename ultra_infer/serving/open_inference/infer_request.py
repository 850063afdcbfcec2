"""The schema of a request to run a model on tensors. A gRPC request is translated into it too."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import pydantic
from pydantic import Field, NonNegativeInt

from ultra_infer.serving.fields import NeutralValues, RequestFields

_MAX_TENSORS = 4096


class ProtocolParameters(RequestFields):
    """The protocol lets a client add parameters of its own. As in Triton, those that no model reads change nothing."""

    model_config = pydantic.ConfigDict(json_schema_extra={"additionalProperties": True})

    advice: ClassVar[Mapping[str, str]] = {"shared_memory_region": "Send the tensor in the request."}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_free_parameters(cls, values: Any) -> Any:
        """Keep those that are implemented, and those that would change the request's meaning and so are refused."""
        if not isinstance(values, dict):
            return values
        known = {*cls.model_fields, *cls.neutral_values, *cls.advice}
        return {name: value for name, value in values.items() if name in known}


class InputParameters(ProtocolParameters):
    """The size of an input's data, if that follows the JSON in binary."""

    binary_data_size: NonNegativeInt | None = None


class InputTensor(RequestFields):
    """One input of a request. Its values are either in `data`, or in binary after the JSON."""

    name: str
    shape: Annotated[list[NonNegativeInt], Field(max_length=32)]
    datatype: Annotated[str, Field(examples=["FP32", "INT64", "BYTES"])]
    parameters: InputParameters = InputParameters()
    data: list[Any] | None = None


class OutputParameters(ProtocolParameters):
    """How one output is sent. Without `binary_data`, the request's `binary_data_output` decides."""

    binary_data: bool | None = None
    classification: NonNegativeInt = 0
    """If it is not 0, the output is this many of its largest values, each as the text VALUE:INDEX."""


class RequestedOutput(RequestFields):
    """An output that the client asks for."""

    name: str
    parameters: OutputParameters = OutputParameters()


class InferParameters(ProtocolParameters):
    """The parameters that apply to a whole request."""

    neutral_values: ClassVar[NeutralValues] = {
        "sequence_id": (0, ""),
        "sequence_start": (False,),
        "sequence_end": (False,),
    }

    binary_data_output: bool = False


class InferRequest(RequestFields):
    """A request to run a model on tensors. If it names no outputs, it gets them all."""

    id: str | None = None
    parameters: InferParameters = InferParameters()
    inputs: Annotated[list[InputTensor], Field(max_length=_MAX_TENSORS)]
    outputs: Annotated[list[RequestedOutput], Field(max_length=_MAX_TENSORS)] = Field(default_factory=list)
