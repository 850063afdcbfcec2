"""`ultra-infer batch`."""


def batch() -> None:
    raise NotImplementedError
