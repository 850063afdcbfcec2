"""The setting `dumps`, which keeps copies of tensors that go into or come out of the graphs of a `GraphSet`.

An entry is a tensor's name, ROLE/TENSOR for that tensor in one graph only, or a role for all of that graph's outputs.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ultra_infer.base.errors import suggest
from ultra_infer.base.settings import SettingError
from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.signature import Signature


def check_dumps(entries: Sequence[str], signatures: Mapping[str, Signature]) -> None:
    """Raise SettingError for an entry that names no graph, input or output. `signatures` has the graphs by role."""
    valid_entries: set[str] = set()
    for role, signature in signatures.items():
        for info in (*signature.inputs, *signature.outputs):
            valid_entries |= _entries_for_tensor(role, info.name) | _entries_for_graph(role)
    for index, entry in enumerate(entries):
        if entry not in valid_entries:
            hint = suggest(entry, valid_entries)
            raise SettingError(("dumps", index), f"no graph, input or output is {entry!r}. {hint}")


def dump_run(
    dumped: dict[str, Array],
    entries: Collection[str],
    role: str,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Array],
) -> None:
    """Add to `dumped` a copy of each tensor of one run that the entries ask for."""
    wants_all_outputs = not _entries_for_graph(role).isdisjoint(entries)
    for name, value in {**inputs, **outputs}.items():
        is_named = not _entries_for_tensor(role, name).isdisjoint(entries)
        if is_named or (wants_all_outputs and name in outputs):
            dumped[_unused_key(f"{role}/{name}", dumped)] = np.array(value)


def _entries_for_tensor(role: str, name: str) -> set[str]:
    return {name, f"{role}/{name}"}


def _entries_for_graph(role: str) -> set[str]:
    """Return the graph's role and, for a part such as 'unet.0', the role that it is a part of."""
    parent_role, _, _ = role.partition(".")
    return {role, parent_role}


def _unused_key(first_key: str, used: Collection[str]) -> str:
    """Return the key for a tensor's first run, or from the second run on that key with '#2', '#3' and so on."""
    key = first_key
    run = 1
    while key in used:
        run += 1
        key = f"{first_key}#{run}"
    return key
