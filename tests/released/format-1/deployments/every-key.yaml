version: 1
name: 007
task: Classify
model: ../models/biased.onnx
revision:  # Only a hub model has one.
backend: ORT
device: CPU
precision: FP32
threads: 1
shapes:
  x: {min: [1, 3, 16, 16], opt: [2, 3, 16, 16], max: [4, 3, 16, 16]}
backend_options:
  ort: {graph_optimization_level: 1}
defects: ignore
graphs:
  model: {inputs: [x, bias], outputs: [y], threads: 2}
residency: prefetch
prefetch: {factor: 2.0, margin_bytes: 1000}
program_cache: [model]
host_tensors: ../models/bias.safetensors
dumps: [y]
hpi_config: {auto_config: false}
batch_size: 4
preprocess:
  - resize: {shorter_side: 20, longer_side: 40, multiple_of: 2, interpolation: bicubic, library: pillow}
  - center_crop: {size: [12, 14]}
  - pad: {size: [16, 16], center: true, fill: 30}
  - normalize: {scale: 0.01, mean: [0.4, 0.5, 0.6], std: [0.5, 0.25, 0.5]}
  - layout: {axes: nchw, channels: bgr}
labels: colours.txt
options: {top_k: 2, activation: sigmoid, channel_order: rgb, reduce_jpeg: false}
serve: {max_wait_ms: 1, max_queue: 8, max_body_bytes: 100000, max_tensor_bytes: 100000, concurrency: 2}
rebuild: true
