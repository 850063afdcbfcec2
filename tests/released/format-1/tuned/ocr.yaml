version: 1
task: ocr
options: {font: ../deployments/squares.ttf, min_side: 96, unclip_ratio: 0.3}
graphs:
  det: {model: ../models/ocr/det.onnx, backend: ort, precision: fp32}
  cls: {model: ../models/ocr/cls.onnx, backend: ort, precision: fp32}
  rec: {model: ../models/ocr/rec.onnx, backend: ort, precision: fp32}
