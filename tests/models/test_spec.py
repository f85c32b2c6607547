import json
import tomllib

import numpy as np
import pytest

from jaxcnn import JaxcnnError, nn
from jaxcnn.models import layer_from_spec, layer_to_spec
from jaxcnn.models.spec import BUILT_IN

RELU = {"type": "relu"}
REQUIRED = {"features": 4, "window": [3, 1], "size": 2, "body": [RELU], "layers": [RELU, RELU]}
REQUIRED |= {"single": 1, "small": [2, 3], "large": [4, 5], "pooled": 6}
REQUIRED |= {"strides": [2, 1], "narrow": [RELU], "skip": [RELU], "mix": [RELU]}
REQUIRED |= {"backbone": RELU, "decoder": RELU, "head": RELU}


@pytest.mark.parametrize("kind", sorted(BUILT_IN.keys() - {"lambda"}))
def test_every_layer_passes_through_json(kind):
    fields = getattr(BUILT_IN[kind], "__dataclass_fields__", {})
    layer = layer_from_spec({"type": kind, **{key: REQUIRED[key] for key in REQUIRED if key in fields}})
    assert type(layer) is BUILT_IN[kind]
    assert layer_from_spec(json.loads(json.dumps(layer_to_spec(layer)))) == layer


def test_numpy_settings_are_plain_numbers():
    model = nn.Sequential(nn.Conv(np.int64(4), 3, padding=((0, 1), (1, 0))), nn.Dropout(np.float32(0.5)))
    assert layer_from_spec(json.loads(json.dumps(layer_to_spec(model)))) == model


def test_a_configs_list_equals_the_python():
    config = tomllib.loads("""layers = [
        { type = "Conv", features = 8, window = 3, name = "stem" },
        { type = "BatchNorm" },
        { type = "residual", body = [{ type = "conv", features = 8, window = [3, 1] }, { type = "ReLU" }] },
        { type = "max-pool", window = 2 },
    ]""")
    assert layer_from_spec(config["layers"]) == nn.Sequential(
        stem=nn.Conv(8, 3),
        batch_norm0=nn.BatchNorm(),
        residual0=nn.Residual(nn.Sequential(nn.Conv(8, (3, 1)), nn.ReLU())),
        max_pool0=nn.MaxPool(2),
    )


def test_a_layer_whose_settings_are_hidden_is_not_rebuilt_with_defaults():
    class Scale(nn.Layer):
        def __init__(self, factor=1):
            self.factor = factor

    with pytest.raises(JaxcnnError, match="model=model"):
        layer_from_spec(layer_to_spec(Scale(2)), [Scale])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ([RELU, {"type": "conv2d"}], "layer 2: unknown layer type 'conv2d'. Did you mean 'conv'"),
        ({"type": "conv", "feature": 3, "window": 3}, "Did you mean 'features'"),
        ({"type": "conv", "features": 3}, "needs 'window'"),
        ({"type": "conv", "features": "3", "window": 3}, "must be a number"),
        ({"type": "dense", "features": 3, "use_bias": "false"}, "true or false"),
        ({"type": "sequential", "layers": 3}, "must be a list"),
        ([{"features": 3}], "Give it a type"),
        ([RELU | {"name": "a"}] * 2, "two layers are named 'a'"),
    ],
)
def test_mistakes_are_named(spec, message):
    with pytest.raises(JaxcnnError, match=message):
        layer_from_spec(spec)
