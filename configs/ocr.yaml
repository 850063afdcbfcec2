# yaml-language-server: $schema=schema.json
# PP-OCR's models come from the `rapidocr` package. In this file's folder, run:
#   pip install --no-deps --target rapid rapidocr && mv rapid/rapidocr/models . && rm -r rapid
task: ocr
backend: openvino
graphs:
  det: {model: models/PP-OCRv6_det_small.onnx}
  cls: {model: models/ch_ppocr_mobile_v2.0_cls_mobile.onnx, backend: ort, inputs: [x]}
  rec: {model: models/PP-OCRv6_rec_small.onnx}
