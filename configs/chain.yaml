# yaml-language-server: $schema=schema.json
# The parts come from: ultra-infer export microsoft/resnet-50 --parts 2 --output configs/models/resnet
task: chain
graphs:
  front: {model: models/resnet/model.0.onnx, backend: openvino, inputs: [pixel_values]}
  back: {model: models/resnet/model.1.onnx, backend: ort, outputs: [logits]}
shapes:
  pixel_values: [1, 3, 224, 224]
residency: prefetch
prefetch: {factor: 4.0, margin_bytes: 500000000}
dumps: [front]
