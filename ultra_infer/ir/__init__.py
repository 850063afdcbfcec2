"""What a model is: its graph, nodes, weights, tensors and shapes."""
