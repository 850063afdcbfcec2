model: microsoft/resnet-50
backend: ort
