"""ACL's numbers and fixed names."""

ON_DEVICE, ON_HOST = 0, 1
"""Run modes: whether this process runs on the NPU's own CPU, which shares its memory."""
HOST_TO_HOST, HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE = range(4)
HUGE_FIRST = 0
FORMAT_ND = 2
ALREADY_INITIALISED = 100002
GEAR_INPUT = "ascend_mbatch_shape_data"
"""The hidden input of a model that has gears."""
