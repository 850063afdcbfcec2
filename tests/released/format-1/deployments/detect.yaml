model: ../models/detector.onnx
