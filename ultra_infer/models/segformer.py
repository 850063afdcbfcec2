from ultra_infer.models.architecture import Architecture

ARCHITECTURES: dict[str, Architecture] = {}
