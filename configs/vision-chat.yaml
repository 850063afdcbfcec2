# yaml-language-server: $schema=schema.json
# One tile in place of up to seventeen: far quicker on a CPU, but blind to small print.
model: HuggingFaceTB/SmolVLM-256M-Instruct
options:
  image_splitting: false
  temperature: 0
  max_new_tokens: 128
