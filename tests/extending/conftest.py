import pytest

from support import projects
from ultra_infer.media.custom_steps import INSTALLED_STEPS
from ultra_infer.tasks.registry import INSTALLED_TASKS


@pytest.fixture
def project(tmp_path):
    return projects.project(tmp_path / "project")


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Installs a module with these entry points, as pip would."""

    def install(code, entry_points):
        site = tmp_path / "site"
        module = f"plugin_{abs(hash(str(tmp_path)))}"
        projects.write(site, f"{module}.py", code)
        projects.write(site, "plugin-1.dist-info/METADATA", "Name: plugin\nVersion: 1\n")
        projects.write(site, "plugin-1.dist-info/entry_points.txt", entry_points.replace("MODULE", module))
        monkeypatch.syspath_prepend(site)
        INSTALLED_TASKS.forget()
        INSTALLED_STEPS.forget()
        return module

    yield install
    INSTALLED_TASKS.forget()
    INSTALLED_STEPS.forget()
