"""`ultra-infer diff`."""


def diff() -> None:
    raise NotImplementedError
