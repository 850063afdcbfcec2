"""Opening a checkpoint's safetensors files, and telling them from the files that users mistake for them."""

import json
import pickle

import numpy as np
import pytest

import ultra_infer as ui
from ultra_infer.nn.weights import open_weights
from ultra_infer.sources.folder import ModelFolder


@pytest.mark.parametrize("header_length", [640, 1152, 2**16 + 640])
def test_a_header_length_that_spells_a_pickles_magic_bytes_is_accepted(tmp_path, header_length):
    header = json.dumps({"bias": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}).ljust(header_length)
    content = header_length.to_bytes(8, "little") + header.encode() + np.float32([1, 2]).tobytes()
    assert content.startswith((b"\x80\x02", b"\x80\x04"))
    (tmp_path / "model.safetensors").write_bytes(content)
    with open_weights(ModelFolder(tmp_path)) as weights:
        weights.ignore("bias")


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_is_still_called_a_pickle(tmp_path, protocol):
    (tmp_path / "model.safetensors").write_bytes(pickle.dumps({"bias": [1.0, 2.0]}, protocol))
    with pytest.raises(ui.ModelError, match="a Python pickle"), open_weights(ModelFolder(tmp_path)):
        pass
