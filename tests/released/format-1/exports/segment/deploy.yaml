version: 1
task: segment
graphs:
  model: {model: model.onnx, sha256: ee1ed6af708e6495fb156d4ea6e99399949fb5c60f0a83ccad5530b8c0cc4dd9}
preprocess:
- letterbox:
    size: [6, 6]
    fill: 0
- normalize: {}
labels: [red, green, blue]
