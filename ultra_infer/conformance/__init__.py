"""The suites that judge a backend."""

from ultra_infer.conformance.contract import contract_tests, run_contract
from ultra_infer.conformance.operators import run_operators
from ultra_infer.conformance.results import Result

__all__ = ["Result", "contract_tests", "run_contract", "run_operators"]
