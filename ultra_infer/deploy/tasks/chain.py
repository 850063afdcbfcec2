"""Graphs in order, wired by their tensors' names."""

from ultra_infer.deploy.plan import Plan
from ultra_infer.tasks.task import ChainTask


def build(plan: Plan) -> ChainTask:
    plan.refuse("preprocess", "labels", "options")
    (graphs := plan.open()).load()
    return ChainTask(graphs, plan.shapes())
