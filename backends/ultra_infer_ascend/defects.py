"""The cases in which an Ascend NPU is known to give a wrong answer without reporting an error.

The list is empty because this backend has not run on an NPU, which is no evidence that there are no such cases.
`ultra-infer conformance --backend ascend --operators` looks for them.
"""

import ultra_infer as ui

DEFECTS: tuple[ui.Defect, ...] = ()
