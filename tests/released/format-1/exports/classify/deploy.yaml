version: 1
task: classify
graphs:
  model: {model: model.onnx, sha256: 99ca86de3ac5fc8869c9bb2932eb1366da7b9ab9cf46a5478f6c4d3b4d4cf5de}
preprocess:
- resize:
    size: [16, 16]
- normalize: {}
labels: labels.txt
