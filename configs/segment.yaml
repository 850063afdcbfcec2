# yaml-language-server: $schema=schema.json
# Your own model, which gives [batch, classes, height, width].
task: segment
model: models/segmenter.onnx
labels: [road, plant, sky]
preprocess:
  - letterbox: {size: [256, 256]}
  - normalize: {mean: [0.5, 0.5, 0.5], std: [0.5, 0.5, 0.5]}
