"""The classes that run ONNX graphs on a backend: `Runtime` for one graph, and `GraphSet` for several.

`loading.py` holds the stages from an option to a running backend, and is the place to start reading.
"""
