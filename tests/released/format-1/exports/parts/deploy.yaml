version: 1
task: chain
graphs:
  model.0: {model: model.0.onnx, sha256: 2a9a60adaffb2f35ef9f49dacaf3187722282d84cc4d05e105df53ae931d957b}
  model.1: {model: model.1.onnx, sha256: 15251eba096efda0d2371c6650141579654ca25f8940d4a3650d68f5e3ebb3d9}
