# yaml-language-server: $schema=schema.json
# PP-OCR's models, as the `rapidocr` package has them in its `models` folder. Copy that folder beside this file.
task: ocr
backend: openvino
graphs:
  det: {model: models/PP-OCRv6_det_small.onnx}
  cls: {model: models/ch_ppocr_mobile_v2.0_cls_mobile.onnx, backend: ort, inputs: [x]}
  rec: {model: models/PP-OCRv6_rec_small.onnx}
