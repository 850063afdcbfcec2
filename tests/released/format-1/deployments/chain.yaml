graphs:
  front: {model: ../models/perceptron.onnx, inputs: [x]}
  back: {model: ../models/negation.onnx, outputs: [z]}
dumps: [front]
