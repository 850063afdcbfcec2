"""An embedding model."""

from ultra_infer.deploy.plan import Plan
from ultra_infer.media.tokenizer import Tokenizer
from ultra_infer.tasks.embed import Embedder, EmbedOptions
from ultra_infer.tasks.task import MAIN

_TEXTS_IN_A_BATCH = 32


def build(plan: Plan) -> Embedder:
    plan.expect_roles(MAIN)
    plan.refuse("preprocess", "labels")
    options, tokenizer = plan.options(EmbedOptions), Tokenizer(plan.required_folder())
    task = Embedder(plan.open(), tokenizer, options, plan.settings.batch_size or _TEXTS_IN_A_BATCH)
    task.load()
    return task
