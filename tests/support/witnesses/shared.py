"""The witnesses of the rules that several backends have."""

import numpy as np

from support.witnesses import witness_from

WITNESSES = {
    "on an x86 CPU without VNNI": witness_from(
        "g (uint8[1, 2] x) => (uint8[1, 1] y) <int8[2, 1] w = {127, 127}, float s = {1}, float t = {500}, "
        "uint8 z = {0}, int8 n = {0}> { y = QLinearMatMul(x, s, z, w, s, n, t, z) }",
        np.uint8([[250, 250]]),
        np.uint8([[127]]),
    ),
    "it wraps around a float": witness_from(
        "g (float[2] x) => (int4[2] y) { y = Cast<to = 22>(x) }", np.float32([9, 1]), np.array([0, 1], "int4"), 25
    ),
    "it divides by the wrong count": "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
}
