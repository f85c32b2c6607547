import jax
import numpy as np
import pytest

import jaxcnn
from jaxcnn import JaxcnnError, models, nn
from jaxcnn.data import Task
from jaxcnn.models import decoder

DEEP = (32, 16, 8, 4, 2)
SMALL = {"depths": (1, 1, 1, 1), "widths": (2, 2, 2, 2)}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "options", "rank", "strides"),
    [
        ("resnet18", SMALL, 2, DEEP),
        ("resnet18", SMALL, 3, DEEP),
        ("convnext_tiny", SMALL, 2, DEEP[:-1]),
        ("vgg11", {"depths": (1,) * 5, "hidden": 2}, 2, DEEP),
        ("mobilenet_v2", {"stages": [(1, 8, 1, 3, 2)] * 2}, 2, (8, 4, 2)),
        ("alexnet", {}, 2, (32, 16, 8, 4)),
        ("convnet", {}, 1, (4, 2, 1)),
    ],
)
def test_each_kind_of_backbone_gives_outputs_for_every_pixel_at_any_size(name, options, rank, strides):
    backbone, key = models.create(name, **options), jax.random.key(0)
    x = jax.ShapeDtypeStruct((1, *(67, 90, 5)[:rank], 3), np.float32)
    model = decoder.around(backbone, jax.eval_shape(backbone.init, key, x), x, 7)
    y, _ = jax.eval_shape(lambda x: model.apply(*model.init(key, x), x), x)
    assert (model.decoder.strides, y.shape) == (strides, (*x.shape[:-1], 7))


def test_a_decoder_keeps_the_backbone_and_saves_and_takes_a_new_head(classifier, tmp_path):
    start = classifier.with_decoder(["sky", "sea"], width=2)
    assert (start.task, start.preprocessing.crop_pct) == (Task("segmentation", ["sky", "sea"]), 1)
    assert start.params["backbone"] == {name: classifier.params[name] for name in ("conv0", "batch_norm0")}
    assert start.state["backbone"] == classifier.state
    start.save(tmp_path)
    loaded = jaxcnn.load(tmp_path)
    assert (loaded.model, loaded.task) == (start.model, start.task)
    jax.tree.map(np.testing.assert_array_equal, loaded.params, start.params)
    other = loaded.with_head(3)
    assert (other.task.kind, other.params["head"]["bias"].shape) == ("segmentation", (3,))
    assert other.params["decoder"] is loaded.params["decoder"]


def test_what_is_no_backbone_is_refused(trained_from):
    for model in (
        models.create("unet", 3, widths=(2, 2)),
        nn.Dense(3),
        nn.Sequential(nn.Flatten(), nn.Dense(3)),
    ):
        with pytest.raises(JaxcnnError, match="with_head"):
            trained_from(model).with_decoder(2)
