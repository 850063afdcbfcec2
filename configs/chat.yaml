# yaml-language-server: $schema=schema.json
model: HuggingFaceTB/SmolLM2-135M-Instruct
precision: int8
options:
  temperature: 0.3
  repetition_penalty: 1.1
  max_new_tokens: 256
