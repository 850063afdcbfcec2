version: 1
task: tensor
graphs:
  model: {model: model.onnx, sha256: fe981c089095e1ab5418a3c8f376bedd5076303309b41da7e03533dcda4bd772}
