"""The settings of one generation."""


class GenerationConfig:
    pass
