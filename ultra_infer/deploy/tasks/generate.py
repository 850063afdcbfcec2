"""A text generator, from a checkpoint that we build or from a decoder that Optimum has exported."""

from ultra_infer.base.settings import SettingError
from ultra_infer.deploy.plan import Plan
from ultra_infer.generation.images import VISION
from ultra_infer.nn import DECODER
from ultra_infer.tasks.generate.generator import GenerateOptions, TextGenerator
from ultra_infer.tasks.task import MAIN

_SEQUENCES = 8


def build(plan: Plan) -> TextGenerator:
    role = MAIN if MAIN in plan.graphs else DECODER
    plan.expect_roles(role, optional=[VISION])
    plan.refuse("preprocess", "labels")
    if role not in plan.graphs:
        raise SettingError(("graphs",), "a decoder holds its cache, so it cannot run in parts")
    options, folder, graphs = plan.options(GenerateOptions), plan.required_folder(), plan.open()
    batch_size = plan.settings.batch_size or _SEQUENCES
    return TextGenerator(graphs, role, plan.graphs[role], folder, options, batch_size, plan.settings.dumps)
