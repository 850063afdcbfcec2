"""Layers that write ONNX, for model families."""

DECODER = "decoder"
"""The role of a language model's graph."""

FIRST_LOGIT = "first_logit"
"""The decoder's input that says from which new token on logits are wanted."""

IMAGE_ROWS = "image_rows"
"""The decoder's input with the embeddings that stand in for negative token ids."""
