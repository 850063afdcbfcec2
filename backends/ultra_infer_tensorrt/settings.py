"""The settings that a user can give this backend."""

import pydantic


class TensorRtSettings(pydantic.BaseModel):
    """The contents of `backend_options["tensorrt"]`."""

    serialize_file: str = ""
    """The file to keep the engine in, in place of the cache."""
    max_batch_size: int = pydantic.Field(32, ge=1)
    """The size up to which a dynamic first axis is built, where `shapes` gives no range for its input."""
    max_workspace_size: int = pydantic.Field(2**30, ge=0)
    """The most bytes of scratch memory that the engine's layers may use."""
    pinned_memory: bool = True
    """Whether copies to and from the GPU go through page-locked host memory."""

    @pydantic.field_validator("serialize_file", mode="before")
    @classmethod
    def _accept_path_or_none(cls, value: object) -> str:
        return str(value or "")
