"""From a checkpoint, in a folder or on the hub, to ONNX graphs."""
