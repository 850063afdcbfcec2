"""The installed backends, for code that lists or runs them.

`names`, `canonical` and `formats` come from `discovery`, which lies below `Backend` and so cannot return that type.
"""

from typing import cast

from ultra_infer.contract.backend import Backend
from ultra_infer.contract.discovery import canonical, formats, import_backend, names

__all__ = ["backend_class", "canonical", "formats", "names"]


def backend_class(name: str) -> type[Backend]:
    """Return the class of the backend with this standard name.

    Raise `BackendUnavailableError` if it is not installed, or if its module fails to import.
    """
    return cast(type[Backend], import_backend(name))
