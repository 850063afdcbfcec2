model: ../models/perceptron.onnx
