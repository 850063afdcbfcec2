task: ocr
backend: ort
threads: 1
graphs:
  det: {model: ../models/ocr/det.onnx, backend: openvino, precision: fp32, outputs: [map]}
  cls: {model: ../models/ocr/cls.onnx, inputs: [x], defects: ignore, device: cpu}
  rec: {model: ../models/ocr/rec.onnx, backend_options: {ort: {graph_optimization_level: 0}}}
residency: on_demand
labels: [1, 2, 3]
options: {min_side: 96, unclip_ratio: 0.3}
