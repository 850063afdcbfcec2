"""The server. docs/serving.md describes its routes.

The front end matches a request to a route in `app.py`, and checks and counts it in `endpoint.py`. The route's handler
parses it and puts it in a model's queue (`batcher.py`). The queue's threads send batches to that model's worker process
(`worker/`), which `supervisor.py` keeps alive. Only a worker imports an engine or a user's code.
"""
