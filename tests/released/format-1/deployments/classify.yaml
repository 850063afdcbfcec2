task: classify
model: ../models/colours.onnx
labels: colours.txt
preprocess: [{resize: {size: [16, 16]}}, {normalize: {}}]
