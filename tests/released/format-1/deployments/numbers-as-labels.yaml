task: classify
model: ../models/colours.onnx
labels: [007, 1.50, no]
preprocess: [{resize: {size: [16, 16]}}, {normalize: {}}]
