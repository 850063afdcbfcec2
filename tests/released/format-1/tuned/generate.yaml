version: 1
model: ../models/llama
backend: ort
precision: fp32
