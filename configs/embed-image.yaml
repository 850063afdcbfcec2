# yaml-language-server: $schema=schema.json
model: facebook/dinov2-small
options: {normalize: true}
