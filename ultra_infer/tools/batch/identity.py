"""What decides a job's results. An output file may only be continued by a job with the same identity.

It is stored in OUTPUT.job, so its keys and their values are a file format. A key that is added later must be left
out where it does not apply, or jobs from earlier releases could not be resumed.
"""

from typing import Any

from ultra_infer.base.cache import Cache
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.deploy.deployment import Deployment
from ultra_infer.deploy.resolving import resolve
from ultra_infer.deploy.schema import ACCELERATOR_LAYOUT, CPU_LAYOUT
from ultra_infer.deploy.task_settings import read_labels
from ultra_infer.models import conversion, exporter
from ultra_infer.sources import diffusers, huggingface, image_processor, paddlex
from ultra_infer.sources.locating import model_files
from ultra_infer.tasks.conventions import MAIN

OPTION_FILES = "file that an option names"
"""Job files of the first release lack this key, even where an option names a file."""

_CONFIG_FILES = (
    huggingface.CONFIG_FILE,
    "generation_config.json",
    image_processor.FILE,
    paddlex.FILE,
    huggingface.TOKENIZER_FILE,
    "tokenizer_config.json",
    "chat_template.jinja",
    diffusers.SCHEDULER_FILE,
)


def job_identity(deployment: Deployment) -> dict[str, Any]:
    """Return the identity. It leaves out where and how fast the job runs, so another backend may go on with it."""
    settings = deployment.settings
    names_labels_file = isinstance(settings.labels, str)
    identity = {
        "task": deployment.task.name,
        "model": _model_digests(deployment),
        "precision": {role: option.precision for role, option in deployment.graphs.items() if option.precision},
        "configuration": settings.model_dump(mode="json", include={"options", "preprocess"}, exclude_unset=True),
        "list of labels": read_labels(deployment.description, strip=True) if names_labels_file else deployment.labels,
    }

    source_files = [file for code in deployment.code() for file in code.source_files()]
    if source_files:
        identity["version of the code"] = sorted({Cache().digest(file) for file in source_files})
    option_files = [path for path in deployment.option_files() if path.is_file()]
    if option_files:
        identity[OPTION_FILES] = [Cache().digest(path) for path in option_files]
    if deployment.uses:
        identity["deployment under `uses`"] = {name: job_identity(use) for name, use in deployment.uses.items()}
    return identity


def in_layout_of_job(deployment: Deployment, earlier_model: object) -> Deployment:
    """Return the deployment with the `weight_layout` that its job was begun with. That is a part of its `model`.

    The default layout depends on the device, and a job of the first release had an accelerator's on any device.
    """
    has_choice = deployment.decoder_role in deployment.rebuildable_roles and not deployment.settings.weight_layout
    if not has_choice or earlier_model in (None, _model_digests(deployment)):
        return deployment
    for layout in (ACCELERATOR_LAYOUT, CPU_LAYOUT):
        other = resolve(deployment.description.with_settings(weight_layout=layout))
        if _model_digests(other) == earlier_model:
            return other
    return deployment


def model_as_onnx_file(deployment: Deployment) -> dict[str, Any] | None:
    """Return the identity's `model` for the ONNX file of a checkpoint that a family builds, if there is such a file.

    A job that was begun before that family existed ran the folder's own file, or one that the exporter has left in
    the cache. Both give the answers of the graph that is built.
    """
    folder = deployment.folder
    if folder is None or list(deployment.graphs) != [MAIN] or not conversion.has_family(folder):
        return None
    if not model_files(folder):
        folder = exporter.find_export(folder, deployment.task.name, Cache()) or folder
    names = model_files(folder)
    if len(names) != 1:
        return None
    return _model_digests(deployment) | {MAIN: RuntimeOption(folder.graph_path(names[0])).cache_key()["model"]}


def _model_digests(deployment: Deployment) -> dict[str, Any]:
    digests = {role: option.cache_key()["model"] for role, option in deployment.graphs.items()}
    folder = deployment.folder
    if folder:
        digests |= {name: folder.digest(name) for name in (*_CONFIG_FILES, *deployment.task_files()) if name in folder}
    if deployment.settings.host_tensors:
        digests["host_tensors"] = Cache().digest(deployment.description.path("host_tensors"))
    return digests
