task: ocr
graphs:
  det: {model: ../models/ocr/det.onnx}
  cls: {model: ../models/ocr/cls.onnx}
  rec: {model: ../models/ocr/rec.onnx}
options: {font: squares.ttf, min_side: 96, unclip_ratio: 0.3}
