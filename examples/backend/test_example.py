from ultra_infer.conformance import contract_tests

test_contract = contract_tests("example")
