# yaml-language-server: $schema=schema.json
model: openai/whisper-tiny
options:
  language: en
