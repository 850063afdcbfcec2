"""`ultra-infer conformance`."""


def conformance() -> None:
    raise NotImplementedError
