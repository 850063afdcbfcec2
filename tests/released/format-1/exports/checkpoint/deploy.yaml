version: 1
task: classify
graphs:
  model: {model: model.onnx, sha256: 939446b54e5a5da04b910387c47aa4f28e87602c232964005b4267a88737d493}
