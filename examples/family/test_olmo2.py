from ultra_infer.conformance import family_tests

TINY = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}

test_olmo2 = family_tests(
    "Olmo2ForCausalLM",
    {
        "plain": TINY,
        "grouped-and-tied": TINY | {"num_key_value_heads": 2, "attention_bias": True, "tie_word_embeddings": True},
    },
)
