task: segment
model: ../models/segmenter.onnx
labels: [red, green, blue]
preprocess: [{letterbox: {size: [6, 6], fill: 0}}, {normalize: {}}]
