version: 1
model: ../models/perceptron.onnx
backend: ort
precision: fp32
