version: 1
task: diffuse
graphs:
  text_encoder: {model: text_encoder.onnx, sha256: 36e747fd68a008263085108fa12c0119b942a38b11e40700af40c35036bc09bc}
  denoiser: {model: denoiser.onnx, sha256: 72dc64dcd7642e0996034924a0d25c1cea59311301564a9a4bd18c0ba6156c60}
  decoder: {model: decoder.onnx, sha256: 541a87db344a8d91ee27cda5eddbebe9d18c9e2a661eb11adb5718f414e23186}
options: {steps: 3, seed: 1, negative_prompt: '0.50'}
