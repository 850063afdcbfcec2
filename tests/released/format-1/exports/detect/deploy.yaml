version: 1
task: detect
graphs:
  model: {model: model.onnx, sha256: acc66a54ebe175f6dea5cd74eba15142650520fe04f5edd4fa71b3381a9990ca}
