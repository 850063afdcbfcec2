"""This suite tests the contract: what every backend must do, whichever operators it supports."""

from ultra_infer.conformance.contract.suite import contract_tests, run_contract

__all__ = ["contract_tests", "run_contract"]
