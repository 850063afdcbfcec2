# yaml-language-server: $schema=schema.json
# Arrays in, arrays out: no pre- or post-processing.
task: tensor
model: microsoft/resnet-50
backend: ort
backend_options:
  ort: {graph_optimization_level: 99}
shapes:
  pixel_values: [1, 3, 224, 224]
