"""`ultra-infer trace`."""


def trace() -> None:
    raise NotImplementedError
