"""The intermediate representation: an ONNX model's graph, nodes, weights, tensors and shapes."""
