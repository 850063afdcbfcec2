"""A segmenter."""

from ultra_infer.deploy.pictures import labels, preprocessor
from ultra_infer.deploy.plan import Plan
from ultra_infer.tasks.segment import Segmenter, SegmentOptions
from ultra_infer.tasks.task import MAIN


def build(plan: Plan) -> Segmenter:
    plan.expect_roles(MAIN)
    options = plan.options(SegmentOptions)
    task = Segmenter(plan.open(), preprocessor(plan), labels(plan), options, plan.settings.batch_size, plan.shapes())
    task.load()
    return task
