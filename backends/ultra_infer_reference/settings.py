"""This module defines the settings that a user can give under `backend_options["reference"]`."""

import pydantic


class ReferenceSettings(pydantic.BaseModel):
    """The `reference` backend has no settings. Checking against this empty model makes any key an error."""
