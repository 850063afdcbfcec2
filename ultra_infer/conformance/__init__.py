"""This package holds the suites that test a backend (contract, operator cases, random graphs) or a model family."""

from ultra_infer.conformance.contract import contract_tests, run_contract
from ultra_infer.conformance.families import family_tests
from ultra_infer.conformance.operators import run_operators
from ultra_infer.conformance.random_graphs import run_random
from ultra_infer.conformance.results import Result

__all__ = ["Result", "contract_tests", "family_tests", "run_contract", "run_operators", "run_random"]
