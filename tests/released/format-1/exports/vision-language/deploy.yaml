version: 1
task: generate
precision: fp32
graphs:
  decoder: {model: decoder.onnx, sha256: 44252c71c71a405a52f1cb83fdcbf6576724986e156ad60c005f0aa44aee2f82}
  vision: {model: vision.onnx, sha256: e3183a2c4524866d718dfa22fe2dcaf97e1bb06024098cc1653de6107afe8680}
