model: ../models/pipeline
options: {steps: 3, seed: 1, negative_prompt: 0.50}
