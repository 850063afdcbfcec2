# yaml-language-server: $schema=schema.json
# The first run exports the model, and needs: pip install 'ultra-infer[export]'
model: google/ddpm-cifar10-32
residency: loop
options: {scheduler: ddim, steps: 20, seed: 1}
