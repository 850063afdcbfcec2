task: classify
model: ../models/colours.onnx
preprocess: [{resize: {size: [16, 16]}}, {normalize: {}}]
hpi_config:
  backend: onnxruntime
  auto_config: false
  auto_paddle2onnx: false
  backend_config:
    cpu_num_threads: 1
    precision: fp32
    use_dynamic_shapes: true
    dynamic_shapes: {x: [[1, 3, 16, 16], [1, 3, 16, 16], [2, 3, 16, 16]]}
