"""The base class of a family's config schemas."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import pydantic

from ultra_infer.base.errors import UnsupportedError
from ultra_infer.base.settings import StrictModel
from ultra_infer.sources.huggingface import CONFIG_FILE, parse_config


class Config(StrictModel):
    """The keys of a checkpoint's config that a family implements, as a pydantic model.

    A key that is not listed, or a value that does not fit its type, refuses the checkpoint: ignoring it could give
    wrong answers. Keys that never change a result, such as `transformers_version` or a dropout, need not be listed.
    """

    unimplemented_keys: ClassVar[Collection[str] | None] = None
    """All further keys that transformers reads for this family. If a class states them, it refuses only those.

    A subclass does not inherit this, since it is another family, for which transformers reads other keys.
    """

    # No schema is published for these, and reading each class's source would slow every import.
    model_config = pydantic.ConfigDict(use_attribute_docstrings=False)

    @classmethod
    def accepts(cls, values: Mapping[str, Any]) -> bool:
        """Return whether a config.json fits this schema. It can serve as an architecture's `fits`."""
        try:
            parse_config(cls, values, CONFIG_FILE)
        except UnsupportedError:
            return False
        return True
