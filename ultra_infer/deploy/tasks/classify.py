"""A classifier."""

from ultra_infer.deploy.pictures import labels, preprocessor
from ultra_infer.deploy.plan import Plan
from ultra_infer.tasks.classify import Classifier, ClassifyOptions
from ultra_infer.tasks.task import MAIN


def build(plan: Plan) -> Classifier:
    plan.expect_roles(MAIN)
    multi_label = plan.config("config.json").get("problem_type") == "multi_label_classification"
    options = plan.options(ClassifyOptions, {"activation": "sigmoid"} if multi_label else None)
    task = Classifier(plan.open(), preprocessor(plan), labels(plan), options, plan.settings.batch_size, plan.shapes())
    task.load()
    return task
