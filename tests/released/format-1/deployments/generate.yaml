model: ../models/llama
precision: fp32
