task: closeups.py:Closeups
uses:
  finder: finder.yaml                 # a source, as `load` takes one
  namer:                              # or a deployment written in place
    model: microsoft/resnet-50
    options: {top_k: 1}
