# yaml-language-server: $schema=schema.json
# Everything spelt out, as your own ONNX file needs it. For that, also add `labels: names.txt`.
task: classify
model: microsoft/resnet-50
backend: openvino
precision: fp32
threads: 2
batch_size: 4
shapes:
  pixel_values: {min: [1, 3, 224, 224], max: [4, 3, 224, 224]}
preprocess:
  - resize: {shorter_side: 256, interpolation: bicubic}
  - center_crop: {size: [224, 224]}
  - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
