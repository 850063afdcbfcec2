"""From a checkpoint to ONNX graphs: one file for each model family, and the exporter for all other models."""
