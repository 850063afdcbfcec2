"""The contract's cases are in the modules here, one for each group. Importing this package registers them all.

A case is a function that takes the `BackendUnderTest`, and whose name states what a backend must do. It fails by
raising `ContractError`, usually through one of the `require` functions, whose last argument names the fault.
"""

from ultra_infer.conformance.contract.cases import buffers, calls, concurrency, dtypes, files, lifecycle, shapes, state

__all__ = ["buffers", "calls", "concurrency", "dtypes", "files", "lifecycle", "shapes", "state"]
