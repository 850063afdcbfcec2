"""`ultra_infer.load`, and the last stage of loading: from a resolved deployment to a running task.

    describe    Read the YAML file and the overrides, and check them. This gives a `Description`.
    resolve     Import code, locate the models, build their graphs, and configure them. This gives a `Deployment`.
    open_task   Open the graphs, and hand them to the task's class as a `Plan`. This gives a `Task`.

A role is the name by which a task knows one of its graphs, such as `det`. A task of one graph calls it `model`.
"""

import os
from contextlib import ExitStack
from typing import Any

from ultra_infer.base.settings import SettingError
from ultra_infer.base.user_code import failing_the_load
from ultra_infer.deploy.deployment import Deployment
from ultra_infer.deploy.description import Description, describe
from ultra_infer.deploy.nesting import locating_errors_of_use
from ultra_infer.deploy.resolving import resolve
from ultra_infer.runtime.graph_set import GraphSet
from ultra_infer.runtime.signature import Expected
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.task import Task

_KEYS_THAT_A_TASK_MAY_READ = ("preprocess", "labels", "options", "uses")
_KEYS_OF_OWN_GRAPHS = ("revision", "shapes", "program_cache", "host_tensors", "dumps")


def load(source: str | os.PathLike[str], /, **overrides: Any) -> Any:
    """Return the `Task` that a YAML file, a hub id, a folder or a model file describes.

    `overrides` are the YAML's keys, and win over the file's. Which task comes back is known only at run time, so
    the result is not typed.
    """
    return load_description(describe(source, overrides))


def load_description(description: Description) -> Task[Any, Any]:
    """Resolve a description and open its task."""
    return open_task(resolve(description))


def open_task(deployment: Deployment) -> Task[Any, Any]:
    """Return a deployment's task, ready to predict. If that fails halfway, all that was opened is closed."""
    _check_against_task(deployment)
    with ExitStack() as stack, deployment.cache_pins.collecting():
        uses = {}
        for name, use in deployment.uses.items():
            with locating_errors_of_use(deployment.description, name, use.description):
                uses[name] = stack.enter_context(open_task(use))

        with deployment.description.origin.locating_errors():
            graphs = stack.enter_context(_open_graphs(deployment)) if deployment.graphs else None
            with failing_the_load(f"loading the task {deployment.task.name}"):
                task = deployment.task.cls.from_plan(_plan(deployment, graphs, uses))
        stack.pop_all()

    task.task = deployment.task.name
    task.pickle_as(load_description, deployment.description)  # Unpickling loads it again.
    return task


def check_deployment(deployment: Deployment) -> None:
    """Raise what `open_task` would for a wrong key, file or signature, without loading an engine."""
    _check_against_task(deployment)
    for name, use in deployment.uses.items():
        with locating_errors_of_use(deployment.description, name, use.description):
            check_deployment(use)
    if deployment.graphs:
        with deployment.description.origin.locating_errors():
            _open_graphs(deployment).close()


def _check_against_task(deployment: Deployment) -> None:
    with deployment.description.origin.locating_errors():
        _refuse_unread_keys(deployment)
        deployment.task.cls.conventions.check_roles(deployment.task.name, deployment.graphs)


def _refuse_unread_keys(deployment: Deployment) -> None:
    """Refuse a key that would be silently without effect."""
    task = deployment.task
    keys_set = deployment.settings.model_fields_set
    for key in _KEYS_THAT_A_TASK_MAY_READ:
        if key in keys_set and key not in task.cls.deployment_keys:
            raise SettingError((key,), f"the {task.name} task does not use this. Remove it, or set `task`.")

    for key in _KEYS_OF_OWN_GRAPHS:
        if key in keys_set and not deployment.graphs:
            raise SettingError((key,), "a pipeline has no graphs of its own. Set this on a deployment under `uses`.")


def _open_graphs(deployment: Deployment) -> GraphSet:
    """Open the graphs and check their signatures. No engine is loaded yet."""
    settings = deployment.settings
    expected = {}  # Each role's declared `inputs`, `outputs` and `sha256`.
    for role, role_settings in settings.graphs.items():
        expectations = role_settings.model_dump(include=set(Expected.model_fields))
        if any(expectations.values()):
            expected[role] = expectations

    graphs = GraphSet(
        deployment.graphs,
        settings.residency,
        prefetch=dict(settings.prefetch),
        program_cache=settings.program_cache,
        host_tensors=deployment.description.path("host_tensors") if settings.host_tensors else None,
        dumps=settings.dumps,
        expected=expected,
        lazy=True,
    )
    graphs.keep_until_closed(deployment.cache_pins)
    return graphs


def _plan(deployment: Deployment, graphs: GraphSet | None, uses: dict[str, Task[Any, Any]]) -> Plan:
    return Plan(
        graph_set=graphs,
        runtime_options=deployment.graphs,
        folder=deployment.folder,
        options=deployment.options,
        model_options=deployment.model_options,
        labels=deployment.labels,
        preprocess=deployment.preprocess,
        batch_size=deployment.settings.batch_size,
        dumps=deployment.settings.dumps,
        uses=uses,
    )
