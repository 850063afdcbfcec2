import numpy as np
import pytest
from PIL import Image

import support
import ultra_infer as ui


@pytest.fixture(scope="module", params=support.ENGINES)
def resnet(request):
    with ui.load(support.RESNET, backend=request.param) as task:
        yield task


def test_real_photos_get_their_labels_in_a_batch_as_alone(resnet, cat):
    photos = [cat, support.photo("coffee")]
    together = resnet.batch_predict(photos)
    assert [result.labels[0] for result in together] == ["Egyptian cat", "espresso"]
    for photo, result in zip(photos, together, strict=True):
        np.testing.assert_allclose(result.scores, resnet.predict(photo).scores, atol=1e-5)


def test_a_bad_item_fails_alone(resnet, cat):
    with pytest.raises(ui.InputError, match="item 1"):
        resnet.batch_predict([cat, b"junk"])
    bad, good = resnet.batch_predict([b"junk", cat], errors="return")
    assert isinstance(bad, ui.InputError) and good.to_dict()["label_ids"][0] == 285


@pytest.mark.parametrize("size", [(1, 1), (4000, 8)])
def test_any_size_gets_a_result_that_can_be_drawn(resnet, size):
    image = Image.new("RGB", size, "red")
    assert resnet.predict(image).draw(image).size == size
    assert image.getpixel((0, 0)) == (255, 0, 0)
