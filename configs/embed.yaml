# yaml-language-server: $schema=schema.json
model: Xenova/all-MiniLM-L6-v2
batch_size: 32
