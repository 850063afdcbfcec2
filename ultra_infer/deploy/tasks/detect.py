"""A detector. One that says nothing of its preprocessing gets YOLO's."""

from ultra_infer.deploy.pictures import labels, preprocessor
from ultra_infer.deploy.plan import Plan
from ultra_infer.sources import ultralytics
from ultra_infer.tasks.detect.task import DetectOptions, Detector
from ultra_infer.tasks.task import MAIN


def build(plan: Plan) -> Detector:
    plan.expect_roles(MAIN)
    graphs = plan.open()
    signature = graphs.signature(MAIN)
    said = ultralytics.defaults(signature.metadata)
    options = plan.options(DetectOptions, {"layout": said.get("layout", "auto")})
    stated = (signature.inputs[0].shape or ())[2:]
    size = stated if stated and min(stated) > 0 else said.get("size", (640, 640))
    ranks = [len(info.shape or (0, 0, 0)) for info in signature.outputs]
    yolo = len(signature.inputs) == ranks.count(3) == 1 and options.layout not in ("paddle", "detr")
    steps = preprocessor(plan, [{"letterbox": {"size": size}}, {"normalize": {}}] if yolo else None)
    task = Detector(graphs, steps, labels(plan, said.get("labels")), options, plan.settings.batch_size, plan.shapes())
    task.load()
    return task
