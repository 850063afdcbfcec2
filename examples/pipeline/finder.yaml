model: facebook/detr-resnet-50
options: {score_threshold: 0.9}
