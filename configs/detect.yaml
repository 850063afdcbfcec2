# yaml-language-server: $schema=schema.json
# For your own YOLO export, `model: best.onnx` is all that is needed.
model: facebook/detr-resnet-50
options: {score_threshold: 0.7}
