"""`ultra-infer chat`."""


def chat() -> None:
    raise NotImplementedError
