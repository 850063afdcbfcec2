"""A bare model: arrays in, arrays out."""

from ultra_infer.deploy.plan import Plan
from ultra_infer.tasks.task import MAIN, TensorTask


def build(plan: Plan) -> TensorTask:
    plan.expect_roles(MAIN)
    plan.refuse("preprocess", "labels", "options")
    (graphs := plan.open()).load()
    return TensorTask(graphs, plan.shapes())
