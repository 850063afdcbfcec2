"""FastDeploy's enumeration of model formats."""

import enum


class ModelFormat(enum.Enum):
    """The format that FastDeploy code passes along with a model.

    It does not decide how the model is read: the file's suffix does. `PADDLE` exists so that such a model can be
    refused with advice on how to convert it.
    """

    AUTOREC = "auto"
    ONNX = "onnx"
    OM = "om"
    PADDLE = "paddle"
