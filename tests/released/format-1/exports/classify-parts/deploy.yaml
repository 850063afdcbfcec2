version: 1
task: classify
graphs:
  model.0: {model: model.0.onnx, sha256: f9ee5d7c6a7fffe3cbf349a3c2919e7bde6d566866cb372bb31732e6d3dc3965}
  model.1: {model: model.1.onnx, sha256: abb64d841b6bf643db1fc7d604a5b0723fcd48600d48df8acc9c0e0bf7674506}
preprocess:
- resize:
    size: [16, 16]
- normalize: {}
labels: labels.txt
