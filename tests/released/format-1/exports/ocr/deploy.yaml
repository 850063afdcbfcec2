version: 1
task: ocr
graphs:
  det: {model: det.onnx, sha256: 49ac9ea98a20731a80d78b9df78f795c3d877b7de828db5d7f8cfd898fe8d4b8}
  cls: {model: cls.onnx, sha256: e61d51576c86b9d79002e399297ad9a0a4ea121992e971fb0125beae7acb2995}
  rec: {model: rec.onnx, sha256: 5c9669aa56b63e3cd3da5edf55c535556674a693e09f860c796b0ab845b79c08}
options: {font: font.ttf, min_side: 96, unclip_ratio: 0.3}
