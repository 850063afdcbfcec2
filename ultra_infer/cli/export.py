"""`ultra-infer export`."""


def export() -> None:
    raise NotImplementedError
