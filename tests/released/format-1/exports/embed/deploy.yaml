version: 1
task: embed
graphs:
  model: {model: model.onnx, sha256: f0fe8e1ab11a174fa9db2bbb33d943c3dc57e94f7008271e7aa84d28c6f3295e}
options: {max_length: 128, prefix: '1.50'}
