"""The Open Inference Protocol of KServe and Triton, with Triton's extensions.

`http_routes.py` and `grpc_methods.py` translate their transport's messages. The other modules do the work for both.
"""
