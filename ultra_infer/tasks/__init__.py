"""The Task contract and the built-in tasks.

`ultra_infer.ModelTask` and `ultra_infer.Pipeline` are enough for most tasks. The names here are for a task that
changes how it is recognised, read, compared or measured. docs/extending.md describes them.
"""

from ultra_infer.tasks.benchmark import Benchmark, Measurement
from ultra_infer.tasks.conventions import Conventions, ModelSettings
from ultra_infer.tasks.items import Body, Item, ItemReader
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.result_formats import ResultFormat
from ultra_infer.tasks.tuning import Metric, Switch, Tuning

__all__ = [
    "Benchmark",
    "Body",
    "Conventions",
    "Item",
    "ItemReader",
    "Measurement",
    "Metric",
    "ModelSettings",
    "Plan",
    "ResultFormat",
    "Switch",
    "Tuning",
]
