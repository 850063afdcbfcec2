"""The witnesses of the reference backend's defects."""

NOT_NEEDED_HERE = ()

WITNESSES = {}
