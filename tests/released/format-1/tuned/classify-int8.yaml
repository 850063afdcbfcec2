version: 1
model: ../models/colours.onnx
task: classify
preprocess:
- resize:
    size: [16, 16]
- normalize: {}
labels: ../deployments/colours.txt
backend: ort
precision: int8
graphs:
  model: {model: classify-int8.model.int8-f1bafb1e.onnx}
