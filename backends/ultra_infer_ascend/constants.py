"""The numbers and names that ACL fixes. Those that start with ACL_ have their names from ACL's C interface."""

ACL_SUCCESS = 0
ACL_ERROR_INVALID_PARAM = 100000
ACL_ERROR_REPEAT_INITIALIZE = 100002

ACL_DEVICE = 0
"""The run mode of a process on the NPU's own CPU, which shares the NPU's memory."""
ACL_HOST = 1
"""The run mode of a process on a host, whose memory is separate from the NPU's."""

ACL_MEMCPY_HOST_TO_HOST = 0
ACL_MEMCPY_HOST_TO_DEVICE = 1
ACL_MEMCPY_DEVICE_TO_HOST = 2
ACL_MEMCPY_DEVICE_TO_DEVICE = 3

ACL_MEM_MALLOC_HUGE_FIRST = 0
"""The allocation policy that prefers huge pages."""

ACL_FORMAT_ND = 2
"""The layout of a plain tensor of any rank."""

ACL_DYNAMIC_TENSOR_NAME = "ascend_mbatch_shape_data"
"""The name of the extra input that atc adds to a model with gears. ACL selects a gear through it."""

UNKNOWN_RANK = -2
"""ACL gives this as the only dimension of a tensor whose rank is not known."""
