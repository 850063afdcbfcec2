# yaml-language-server: $schema=schema.json
model: cross-encoder/ms-marco-MiniLM-L6-v2
precision: int8
options:
  activation: sigmoid
