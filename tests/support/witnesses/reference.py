"""The witnesses of the reference backend's defects."""

import math

import numpy as np

from support.witnesses import witness_from

NOT_NEEDED_HERE = ()

# With no slope, each pair of classes has the odds that these offsets give: those of the shares 0.7, 0.2 and 0.1.
_PAIRWISE_OFFSETS = [math.log(0.2 / 0.7), math.log(0.1 / 0.7), math.log(0.1 / 0.2)]

WITNESSES = {
    "it rounds a float16 sum of exponentials": witness_from(
        """g (float16[1, 2] x) => (float16[1] y) {
            e = Exp(x) s = ReduceSum<axes = [1], keepdims = 0>(e) y = Log(s)
        }""",
        np.float16([[0, -8]]),
        np.float16([math.log1p(math.exp(-8))]),
        opset=12,
    ),
    "it combines the pairwise probabilities": witness_from(
        f"""g (float[1, 1] x) => (float[1, 3] y) {{
            label, y = ai.onnx.ml.SVMClassifier<classlabels_ints = [0, 1, 2], vectors_per_class = [1, 1, 1],
                support_vectors = [1.0, 1.0, 1.0], coefficients = [0.0, 0.0, 0.0, 0.0, 0.0, 0.0],
                kernel_params = [1.0, 0.0, 1.0], rho = [1.0, 1.0, 1.0],
                prob_a = [0.0, 0.0, 0.0], prob_b = {_PAIRWISE_OFFSETS}>(x)
        }}""",
        np.float32([[1]]),
        np.float32([[0.7, 0.2, 0.1]]),
        rtol=0.02,
    ),
}
