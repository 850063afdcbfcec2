"""The script that a child process starts with. Its argument is only a label for the system's list of processes."""

import json
import os
import sys

SETTINGS_VARIABLE = "ULTRA_INFER_CHILD_SETTINGS"

_STDIN, _STDOUT, _STDERR = 0, 1, 2


def main() -> None:
    """Move the parent's pipes aside, since engines print. Then take its `sys.path`, and answer its calls."""
    incoming, outgoing = os.dup(_STDIN), os.dup(_STDOUT)
    os.dup2(os.open(os.devnull, os.O_RDONLY), _STDIN)
    os.dup2(_STDERR, _STDOUT)
    sys.stdout = sys.stderr

    sys.path[:], arena_files, parent_id, log_level = json.loads(os.environ.pop(SETTINGS_VARIABLE))
    from ultra_infer.base.processes.child import answer_parent

    answer_parent(incoming, outgoing, arena_files, parent_id, log_level)


if __name__ == "__main__":
    main()
