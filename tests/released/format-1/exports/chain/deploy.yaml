version: 1
task: chain
graphs:
  front: {model: front.onnx, sha256: 0071b1a72170e80b52870d63b7836423d07693baa4c1cb540cd7e3910d71dd1f}
  back: {model: back.onnx, sha256: 42bd273bfdfbf1151fdb528fe63d8e3dc3fc120f006511f61b2131f3c983799a}
dumps: [front]
