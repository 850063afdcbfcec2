"""Imports pyACL, or the stub of it, and probes for NPUs."""

import functools
import os

import ultra_infer as ui
from ultra_infer_ascend.acl_library import AclLibrary
from ultra_infer_ascend.dtypes import DTYPES
from ultra_infer_ascend.settings import AscendSettings

STUB_NOTICE = "this is the Ascend stub: it computes on the CPU, and shows nothing about an NPU's speed or accuracy"

_NO_TOOLKIT = (
    "it needs an Ascend NPU and Huawei's CANN toolkit, whose set_env.sh makes the acl module importable. "
    "PyPI's packages of that name are something else. To try the adapter without either, set runtime=stub."
)
_NO_NPU = "ACL finds no NPU. Check its driver with `npu-smi info`."
_FORKED = "this process was forked from one that had used ACL. Start it with multiprocessing's 'spawn' method."

_PRECISIONS = ("fp32", "fp16", "int8")
_RANK = 10
"""Automatic selection tries the lowest rank first."""


def library(settings: AscendSettings) -> AclLibrary:
    """Return the real library or the stub, as the settings say. All runtimes in the process share it."""
    if settings.runtime == "stub":
        return _stub_library(settings.stub_run_mode)
    return _real_library()


@functools.cache
def _stub_library(run_mode: str) -> AclLibrary:
    from ultra_infer_ascend.stub import StubAcl

    return AclLibrary(StubAcl(on_host=run_mode == "host"))


@functools.cache
def _real_library() -> AclLibrary:
    import acl

    return AclLibrary(acl)


def probe(settings: AscendSettings) -> ui.Probe:
    """Report ACL's version and the NPUs, or what is missing."""
    if settings.runtime == "stub":
        return _probe_stub()
    return _probe_hardware()


def _probe_stub() -> ui.Probe:
    """Describe the stub. It has no rank, so it is never chosen automatically."""
    support = ui.DeviceSupport(precisions=(*_PRECISIONS, "int4"), dtypes=tuple(DTYPES), hardware="a stub")
    return ui.Probe("stub", {"npu": support}, notes=(STUB_NOTICE,))


def _probe_hardware() -> ui.Probe:
    try:
        acl_library = _real_library()
        if acl_library.pid not in (None, os.getpid()):
            return ui.Probe(missing={"npu": _FORKED})
        count = acl_library.call("rt.get_device_count")
        version_numbers = acl_library.acl.get_version()[:3]  # A status follows the major, minor and patch numbers.
    except (ImportError, AttributeError):  # An unrelated module named acl imports, but lacks these functions.
        return ui.Probe(missing={"npu": _NO_TOOLKIT})
    except RuntimeError as error:
        return ui.Probe(missing={"npu": f"{_NO_NPU} ({error})"})

    version = ".".join(str(number) for number in version_numbers)
    if not count:
        return ui.Probe(version, missing={"npu": _NO_NPU})
    chip = acl_library.acl.get_soc_name() or ""
    support = ui.DeviceSupport(precisions=_PRECISIONS, dtypes=tuple(DTYPES), rank=_RANK, count=count, hardware=chip)
    return ui.Probe(version, {"npu": support})
