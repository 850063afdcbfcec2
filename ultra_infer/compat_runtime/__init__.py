"""FastDeploy's spellings for running a model: `FDTensor`, its methods of `Runtime`, and `is_built_with_*`.

They need buffers and installed backends, so they lie above `contract`. The spellings of options are in `compat`.
"""
