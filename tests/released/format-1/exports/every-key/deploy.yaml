version: 1
name: '007'
task: classify
backend: ort
precision: fp32
threads: 2
backend_options:
  ort: {graph_optimization_level: 1}
shapes:
  x:
    min: [1, 3, 16, 16]
    opt: [2, 3, 16, 16]
    max: [4, 3, 16, 16]
defects: ignore
graphs:
  model: {model: model.onnx, sha256: a3acffd94c2792f156fd63ebe4265ee680676ad7e3679d4ca0ba56af48d51f17}
residency: prefetch
prefetch: {factor: 2.0, margin_bytes: 1000}
program_cache: [model]
dumps: [y]
batch_size: 4
preprocess:
- resize: {shorter_side: 20, longer_side: 40, multiple_of: 2, interpolation: bicubic,
    library: pillow}
- center_crop:
    size: [12, 14]
- pad:
    size: [16, 16]
    fill: 30
    center: true
- normalize:
    scale: 0.01
    mean: [0.4, 0.5, 0.6]
    std: [0.5, 0.25, 0.5]
- layout: {axes: nchw, channels: bgr}
serve: {max_wait_ms: 1.0, max_queue: 8, max_body_bytes: 100000, max_tensor_bytes: 100000,
  concurrency: 2}
options: {top_k: 2, activation: sigmoid, channel_order: rgb, reduce_jpeg: false}
labels: labels.txt
host_tensors: host.safetensors
