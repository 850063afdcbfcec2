"""YOLO models that Ultralytics makes and exports, with random weights that find a few dozen objects in a photo."""

import os
import tempfile
from pathlib import Path

import numpy as np

import support

NAMES = {0: "nut", 1: "bolt", 2: "gear"}
PHOTOS = ("astronaut", "chelsea", "coffee", "rocket")


def import_ultralytics():
    """Import it so that it stays offline, installs nothing, and keeps its settings out of the user's home."""
    os.environ.setdefault("YOLO_CONFIG_DIR", tempfile.mkdtemp())
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    import ultralytics

    ultralytics.settings.update(sync=False)
    return ultralytics


def exported(folder, design, size=160, names=NAMES, channels=3, share_of_objects=0.03, **arguments):
    """Return the ONNX file of a model such as `yolo11n-seg`. `arguments` are those of Ultralytics' `export`."""
    ultralytics = import_ultralytics()
    import torch

    torch.manual_seed(0)
    model = (ultralytics.RTDETR if "rtdetr" in design else ultralytics.YOLO)(f"{design}.yaml")
    network = type(model.model)(f"{design}.yaml", ch=channels, nc=len(names), verbose=False)
    network.names, network.args, network.task = dict(names), model.model.args, model.task
    network.pt_path = str(folder / f"{design}.pt")
    height, width = (size, size) if isinstance(size, int) else size
    photos = np.stack([np.asarray(support.photo(name).resize((width, height))) for name in PHOTOS])
    _bring_to_life(network, torch.tensor(photos).permute(0, 3, 1, 2)[:, :channels] / 255, share_of_objects)
    model.model = network
    return Path(model.export(**{"format": "onnx", "imgsz": size} | arguments))


def _bring_to_life(network, photos, share_of_objects):
    """Set each layer's scale from real photos. A new model gives every picture the same answer, and finds nothing."""
    import torch

    def keep_scale(norm, inputs):
        # With a bias, the activations stay nearly linear, so rounding is not amplified from layer to layer.
        norm.running_mean[:] = inputs[0].mean((0, 2, 3))
        norm.running_var[:] = inputs[0].var((0, 2, 3)).mean() + norm.eps
        norm.bias[:] = 2

    def spread(layer, inputs, output, is_for_classes):
        scale = 1.5 / output.std((0, 2, 3)).clamp(min=1e-3)
        centred = (output - output.mean((0, 2, 3), keepdim=True)) * scale[:, None, None]
        shift = -1 - centred.flatten().quantile(1 - share_of_objects / len(network.names)) if is_for_classes else 0
        layer.weight *= scale[:, None, None, None]
        layer.bias[:] = (layer.bias - output.mean((0, 2, 3))) * scale + shift + (layer.out_channels == 4) * 3

    hooks = []
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            hooks.append(module.register_forward_pre_hook(keep_scale))
        elif isinstance(module, torch.nn.Conv2d) and module.bias is not None and "proto" not in name:
            is_for_classes = "cv3" in name
            hooks.append(module.register_forward_hook(lambda *given, kind=is_for_classes: spread(*given, kind)))
    with torch.no_grad():
        network.eval()(photos)
    for hook in hooks:
        hook.remove()
