"""A pipeline of two models: one finds the objects in a photo, and the other names each from close up.

ultra-infer serve examples/pipeline/closeups.yaml
curl --data-binary @cat.jpg http://127.0.0.1:8000/v1/models/closeups/predict
"""

from PIL import Image

import ultra_infer as ui


class Closeups(ui.Pipeline):
    takes = "image"

    class Options(ui.Options):
        min_side: int = 32
        """A box with a shorter side than this, in pixels, is too small to look at."""

    def predict(self, image: Image.Image) -> dict:
        found = self.uses["finder"].predict(image)

        objects = []
        for box, kind in zip(found.boxes, found.labels, strict=True):
            left, top, right, bottom = box
            if min(right - left, bottom - top) >= self.options.min_side:
                objects.append({"box": [round(value) for value in box], "kind": kind})

        crops = [image.crop(tuple(entry["box"])) for entry in objects]
        for entry, answer in zip(objects, self.uses["namer"].batch_predict(crops), strict=True):
            entry["name"] = answer.labels[0]
        return {"objects": objects}
