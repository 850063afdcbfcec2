"""This one line gives pytest a test for each case of the backend contract."""

from ultra_infer.conformance import contract_tests

test_contract = contract_tests("example")
