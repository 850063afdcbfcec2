version: 1
task: generate
precision: int8
graphs:
  decoder: {model: decoder.onnx, sha256: 68a30f121e11016ae16e1c5c374d578f6980a30db4dba6006376a181eb0a8075}
