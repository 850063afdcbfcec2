task: pets.py:Pets
model: microsoft/resnet-50
options: {threshold: 0.4}
