model: ../models/llama
precision: fp32
options:
  stop: [007]
  logit_bias: {5: 100}
