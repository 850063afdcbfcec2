"""What every backend must do, whatever its operators."""

from ultra_infer.conformance.contract.suite import contract_tests, run_contract

__all__ = ["contract_tests", "run_contract"]
