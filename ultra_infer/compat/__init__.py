"""FastDeploy's and PaddleX's spellings of backend names and of options.

`RuntimeOption` inherits these calls, so this package lies below `contract`. The spellings that need a buffer or an
installed backend lie above it, in `compat_runtime`. Apart from the backends, only these two packages name an engine.
"""
