"""This package holds the suites that test a backend (the contract, and ONNX's operator cases) or a model family."""

from ultra_infer.conformance.contract import contract_tests, run_contract
from ultra_infer.conformance.families import family_tests
from ultra_infer.conformance.operators import run_operators
from ultra_infer.conformance.results import Result

__all__ = ["Result", "contract_tests", "family_tests", "run_contract", "run_operators"]
