# yaml-language-server: $schema=schema.json
# A hub checkpoint brings its own task, preprocessing and labels.
model: microsoft/resnet-50
backend: fastest
options: {top_k: 3}
