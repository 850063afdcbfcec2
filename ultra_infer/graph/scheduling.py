"""Orders the nodes of a graph so that it changes hands between its owners as seldom as possible."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

from ultra_infer.graph.dataflow import NodeGroup

Owner = TypeVar("Owner", bound=Hashable)


def schedule(groups: Sequence[NodeGroup], owners: Mapping[NodeGroup, Owner]) -> list[tuple[Owner, list[NodeGroup]]]:
    """Return the groups in turns, each with one owner, that can run one after another.

    In its turn, an owner runs all that it can. Each owner is tried as the first. For two owners, no order is shorter.
    """
    first_owners = dict.fromkeys(owners[group] for group in groups)
    return min((_take_turns(groups, owners, first) for first in first_owners), key=len, default=[])


def _take_turns(
    groups: Sequence[NodeGroup], owners: Mapping[NodeGroup, Owner], owner: Owner
) -> list[tuple[Owner, list[NodeGroup]]]:
    turns = []
    waiting = list(groups)
    while waiting:
        runnable = _runnable_by_owner(waiting, owners)
        if owner not in runnable:
            owner = max(runnable, key=lambda other: len(runnable[other]))
        turns.append((owner, runnable[owner]))
        done = set(runnable[owner])
        waiting = [group for group in waiting if group not in done]
    return turns


def _runnable_by_owner(waiting: Sequence[NodeGroup], owners: Mapping[NodeGroup, Owner]) -> dict[Owner, list[NodeGroup]]:
    """Return, for each owner that can go on, the groups that it can run without waiting for another."""
    runnable = defaultdict(list)
    # For each tensor that is still to be computed, all the owners whose work it needs.
    owners_needed: dict[str, set[Owner]] = {}
    for group in waiting:
        needed = {owners[group]}.union(*(owners_needed.get(name, ()) for name in group.reads))
        owners_needed.update(dict.fromkeys(group.writes, needed))
        if len(needed) == 1:
            runnable[owners[group]].append(group)
    return dict(runnable)
