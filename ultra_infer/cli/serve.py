"""`ultra-infer serve`."""


def serve() -> None:
    raise NotImplementedError
