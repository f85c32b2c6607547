"""The ONNX export, against ONNX's checker and ONNX Runtime."""

import collections
import dataclasses
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from jax import lax
from onnxruntime import quantization

import jaxcnn
from jaxcnn import JaxcnnError, models, nn, ops
from jaxcnn.data import Heads, Preprocessing, SeveralInputs, Task

RANDOM = np.random.RandomState(0)
KERNEL, MATRIX = (RANDOM.normal(0, 0.3, shape).astype("f") for shape in [(3, 3, 4, 4), (4, 4)])
CHANNELS_LAST = "NHWC", "HWIO", "NHWC"


def with_random_weights(model, shape):
    """Weights that keep the features near 1, with statistics and scales that are not neutral."""
    random = np.random.RandomState(1)

    def draw(path, leaf):
        if path[-1].key in ("scale", "variance"):
            return random.uniform(0.5, 1, leaf.shape).astype("f")
        spread = np.prod(leaf.shape[:-1]) ** -0.5 if leaf.ndim > 1 else 0.2
        return random.normal(0, spread, leaf.shape).astype("f")

    weights = jax.tree.map_with_path(
        draw, jax.eval_shape(lambda key: model.init(key, (2, *shape)), jax.random.key(0))
    )
    return models.Trained(model, *weights, None, Preprocessing(shape, mean=0.4, std=0.3))


def run(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {given.name: x for given, x in zip(session.get_inputs(), inputs, strict=True)})


def check(trained, path):
    """Hold the export to XLA's results at two batch sizes, and count its operators."""
    trained.export(path)
    onnx.checker.check_model(path, full_check=True)
    images = np.random.RandomState(2).randint(0, 256, (3, *trained.preprocessing.shape), np.uint8)
    with jaxcnn.backend("xla"):
        expected = jax.tree.leaves(trained.logits(images, 3))
    for count in 3, 1:
        for got, wanted in zip(run(path, images[:count]), expected, strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted[:count].shape)
            np.testing.assert_allclose(got, wanted[:count], atol=1e-4, rtol=0)
    return collections.Counter(node.op_type for node in onnx.load(path).graph.node)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def test_a_graph_has_the_forms_that_runtimes_fuse_and_one_transpose(path):
    model = nn.Sequential(
        *(nn.Conv(8, 3, stride=2), nn.BatchNorm(), nn.ReLU(), nn.MaxPool(2, ceil_mode=True)),
        nn.Residual(nn.Sequential(nn.BatchNorm(), nn.ReLU6(), nn.DepthwiseConv(3), nn.LayerScale())),
        nn.SqueezeExcite(gate=nn.HardSigmoid()),
        *(nn.Upsample(2), nn.HardSwish(), nn.ConvTranspose(4, 3, stride=2), nn.BatchNorm(), nn.GELU()),
        *(nn.AvgPool(2), nn.SiLU(), nn.Flatten(), nn.Dropout(), nn.Dense(5), nn.BatchNorm(), nn.LeakyReLU()),
    )
    assert check(with_random_weights(model, (9, 13, 3)), path) == {
        **{"Transpose": 1, "Cast": 1, "Sub": 1, "Mul": 3, "Add": 1, "Reshape": 3},
        **{"Conv": 2, "ConvTranspose": 1, "Gemm": 3, "BatchNormalization": 1},
        **{"MaxPool": 1, "AveragePool": 1, "GlobalAveragePool": 1, "Resize": 1},
        **{"Relu": 2, "Clip": 1, "HardSigmoid": 1, "HardSwish": 1, "Gelu": 1, "Sigmoid": 1, "LeakyRelu": 1},
    }


@pytest.mark.parametrize(
    ("name", "options", "shape", "transposes"),
    [
        ("unet", {"widths": (4, 6)}, (9, 11, 3), 2),  # in and out
        ("cnn_lstm", {"widths": (4,), "hidden": 5}, (7, 2), 2),  # in, and for the loop
        ("convnextv2_atto", {"depths": (1, 1), "widths": (4, 8)}, (17, 24, 3), 7),  # and around layer norms
    ],
)
def test_small_models(name, options, shape, transposes, path):
    counts = check(with_random_weights(models.create(name, 3, **options), shape), path)
    assert (counts["Transpose"], counts["LSTM"]) == (transposes, name == "cnn_lstm")


FAMILIES = {
    "alexnet": {"widths": (4,) * 5, "hidden": 8},
    "convnet": {},
    "lenet5": {},
    "resnet20": {"depths": (1, 1, 1)},
    "vgg11": {"widths": (4,) * 5, "hidden": 8},
}
LARGER = """densenet121 densenetblur121d ecaresnet26t efficientnet_b0 googlenet inception_v3 mobilenet_v2
mobilenet_v3_small mobilenetv4_conv_small regnety_002 resnet50_gn resnetrs50
seresnext26d_32x4d tf_efficientnetv2_b0"""


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(name, marks=pytest.mark.thorough) for name in FAMILIES),
        *(pytest.param(name, marks=pytest.mark.slow) for name in LARGER.split()),
    ],
)
def test_every_family_has_no_transpose_between_layers(name, path):
    model = models.create(name, 5, **FAMILIES.get(name, {}))
    assert check(with_random_weights(model, (77, 83, 3)), path)["Transpose"] == 1


@pytest.mark.thorough
def test_a_decoder_on_a_backbone(path):
    backbone = with_random_weights(models.create("resnet20", depths=(1, 1, 1)), (13, 18, 3))
    assert check(backbone.with_decoder(3, width=2), path)["Transpose"] == 2


def arithmetic(x):
    unary = (
        jnp.sin,
        jnp.cos,
        jnp.abs,
        jnp.sign,
        jnp.floor,
        jnp.ceil,
        jnp.round,
        lax.round,
        jnp.exp2,
        jnp.arctan,
    )
    curves = (
        jax.nn.elu,
        jax.nn.softplus,
        jax.nn.mish,
        jax.nn.gelu,
        jax.nn.softmax,
        jax.nn.log_softmax,
        lax.erfc,
    )
    others = (
        x**3,
        (2 + x * x) ** -2,
        (3 + x) ** 0.3,
        lax.rsqrt(3 + x),
        x % 0.7,
        lax.clamp(-0.2, x, 0.5),
        1 - x,
    )
    tests = (x > 0) & ~(x >= 1) | (x != x[:, :1]), jnp.isfinite(x), jnp.where(x < 0, x < -1, x > 1)
    choices = lax.select_n((x > 0).astype(int) + (x > 1), x, -x, 2 * x), x.astype(int) & 1
    return [function(x) for function in (*unary, *curves)], others, tests, choices


def reductions(x):
    sums = x.sum((1, 3)), x.mean(-1, keepdims=True) * x, x.var((1, 2)), x[:, :2].prod(1), x.cumsum(2)
    return sums, x.max(1), x.min((2, 3)), x.argmax(-1), x.argmin(1), (x > 1).any(1), (x > -1).all(3)


def moves(x):
    batch, ids = x.shape[0], (x[:, 0, :, 0] > 0).astype(int) + 2
    cuts = x[:, 1:4, :2], x[:, ::2, 1::2], x[:, :3, ::2], x[:, -1], x[..., ::-1], x[:, np.array([3, 0, 0])]
    pads = [jnp.pad(x, ((0, 0), (2, 1), (0, 3), (0, 0)), mode) for mode in ("constant", "edge", "reflect")]
    joins = jnp.stack([x, -x], 2), jnp.tile(x, (1, 2, 1, 1)), jnp.split(x, [1], 3), jnp.unstack(x, axis=1)
    shuffled = x.reshape(batch, 5, 6, 2, 2).swapaxes(3, 4).reshape(x.shape)
    shapes = x.reshape(batch, 30, 4), x.reshape(batch, -1), x.transpose(0, 2, 3, 1), shuffled
    folded = jnp.tanh(x.reshape(batch * 5, 24)).reshape(batch, 5, 24)
    rest = jnp.roll(x, 2, 2), jnp.repeat(x, 3, 3), jnp.ones_like(x), jnp.take(MATRIX, ids, 0), x
    spread = lax.pad(x, 0.5, [(0, 0, 0), (-1, 2, 1), (1, -2, 0), (0, 0, 0)])
    return cuts, pads, joins, shapes, folded, rest, spread, jnp.concatenate([x, jnp.zeros_like(x)], 3)


def windows(x):
    first = lax.conv(x.transpose(0, 3, 1, 2), KERNEL.transpose(3, 2, 0, 1), (2, 1), "SAME")
    cropped = lax.conv_general_dilated(x, KERNEL, (2, 1), [(-1, 4), (5, 0)], (2, 3), (1, 2), CHANNELS_LAST)
    convs = ops.conv(x, KERNEL[:, :, :2], groups=2, dilation=2, pad_mode="wrap"), first, cropped
    stamps = [
        ops.conv_transpose(x, KERNEL[:, :, :2], stride=stride, padding=1, groups=2, output_padding=stride - 1)
        for stride in (1, 2)
    ]
    pools = ops.avg_pool(x, 3, stride=2, padding=1, ceil_mode=True), ops.max_pool(x, 2, dilation=2, padding=1)
    sums = lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 1, 1, 1), ((0, 0), (3, 0), (0, 1), (0, 0)))
    adaptive = ops.adaptive_avg_pool(x, (2, 3)), ops.spatial_pyramid_pool(x), ops.global_max_pool(x)
    sizes = (
        ops.upsample(x, (3, 2)),
        ops.upsample(x, size=7),
        ops.upsample(x, method="linear"),
        ops.blur_pool(x),
    )
    return convs, stamps, pools, sums, adaptive, sizes


def norms_and_products(x):
    scale, bias = MATRIX[:2]
    norms = (
        ops.group_norm(x, scale, bias, groups=2),
        ops.layer_norm(x, scale, bias),
        ops.local_response_norm(x, 3),
    )
    gram = jnp.einsum("bhwc,bhwd->bcd", x, x) / 30
    shared = x @ MATRIX  # its bias must not reach its other reader
    products = gram, x @ scale, jnp.einsum("bhwc,wd->bhcd", x, np.ones((6, 2), "f")), norms[1] @ MATRIX.T
    return (
        norms,
        products,
        shared + bias[None, None, None],
        shared,
        shared * np.arange(6.0).reshape(1, 1, 6, 1) / 6,
    )


def loops(x):
    weights = KERNEL.reshape(-1, 8)[:4], KERNEL.reshape(-1, 8)[4:6], MATRIX[:2].ravel()
    backwards = ops.lstm(x[:, 0], *weights, reverse=True, initial=(x[:, 1, 1, :2], x[:, 2, 2, :2]))
    stacked = ops.lstm(backwards[0], weights[1], *weights[1:])
    sums = lax.scan(lambda total, row: (total / 2 + row, total), x[:, 0], x.swapaxes(0, 1), reverse=True)
    recurrent = backwards, stacked, sums[0], sums[1].swapaxes(0, 1)
    repeated = lax.fori_loop(0, 3, lambda i, y: jnp.tanh(ops.conv(y, KERNEL) + x[:, i][:, None]), x)
    noise = jax.random.normal(jax.random.key(0), (1, *x.shape[1:]))
    return recurrent, repeated, jax.checkpoint(jnp.sin)(x) + noise, jax.vmap(lambda one: one @ MATRIX)(x)


@pytest.mark.parametrize(
    "function",
    [
        windows,
        moves,
        *(
            pytest.param(f, marks=pytest.mark.thorough)
            for f in (arithmetic, reductions, norms_and_products, loops)
        ),
    ],
)
def test_a_users_own_operations(function, path):
    check(with_random_weights(nn.Lambda(function), (5, 6, 4)), path)


def test_operations_across_the_batch(path):
    def across(x):
        rows = x.reshape(x.shape[0], -1)
        return rows @ rows.T, x - x.mean(0, keepdims=True), x[1:], jnp.arange(x.shape[0])

    trained = with_random_weights(nn.Lambda(across), (2, 3, 2))
    trained.export(path)
    images = RANDOM.randint(0, 256, (5, 2, 3, 2), np.uint8)
    for got, wanted in zip(run(path, images), across(trained.preprocessing.normalise(images)), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


@dataclasses.dataclass(frozen=True)
class Patient(nn.Composite):
    encoder: nn.Layer

    def connect(self, x, run):
        return {"kind": run("encoder", x["image"]), "mass": x["age"]}


def test_inputs_outputs_and_metadata(classifier, path):
    parts = {"image": classifier.preprocessing, "age": Preprocessing((1,), dtype="float32", white=None)}
    task = Heads(heads={"kind": classifier.task, "mass": Task("regression", ["kg"], mean=[9], std=[2])})
    weights = {"encoder": classifier.params}, {"encoder": classifier.state}
    trained = models.Trained(Patient(classifier.model), *weights, task, SeveralInputs(parts=parts))
    trained.export(path)
    session = onnxruntime.InferenceSession(path)
    images, ages = RANDOM.randint(0, 256, (4, 6, 6, 3), np.uint8), np.arange(4, dtype="f")[:, None]
    kind, mass = session.run(["output_kind", "output_mass"], {"input_image": images, "input_age": ages})
    np.testing.assert_allclose(kind, classifier.logits(images), atol=1e-4)
    np.testing.assert_allclose(mass, 9 + 2 * ages)
    facts = {name: json.loads(text) for name, text in session.get_modelmeta().custom_metadata_map.items()}
    assert Task.from_dict(facts["task"]) == task
    assert Preprocessing.from_dict(facts["preprocessing"]) == trained.preprocessing

    classifier.export(path.with_suffix(".bin"), format="onnx")
    session = onnxruntime.InferenceSession(path.with_suffix(".bin"))
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["a", "b", "c"]
    assert [(each.name, each.shape) for each in (*session.get_inputs(), *session.get_outputs())] == [
        ("input", ["batch", 6, 6, 3]),
        ("output", ["batch", 3]),
    ]


def test_onnx_runtimes_quantiser_takes_it(path):
    model = nn.Sequential(
        *(nn.Conv(8, 3), nn.BatchNorm(), nn.ReLU(), nn.AvgPool(2)),
        nn.Residual(nn.Sequential(nn.DepthwiseConv(3), nn.HardSwish(), nn.SqueezeExcite())),
        *(nn.MaxPool(2), nn.Upsample(2), nn.Conv(8, 1), nn.ReLU6(), nn.GlobalAvgPool(), nn.Dense(10)),
    )
    with_random_weights(model, (12, 12, 3)).export(path)
    images, small = RANDOM.randint(0, 256, (16, 12, 12, 3), np.uint8), path.with_name("int8.onnx")

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([{"input": images}])

        def get_next(self):
            return next(self.batches, None)

    quantization.quantize_static(path, small, Calibration(), per_channel=True, reduce_range=True)
    graph = onnx.load(small).graph
    makers = {node.output[0]: node.op_type for node in graph.node}
    read = [
        makers.get(name) for node in graph.node if node.op_type in ("Conv", "Gemm") for name in node.input
    ]
    assert set(read) == {"DequantizeLinear"}
    (exact,), (rough,) = run(path, images), run(small, images)
    assert np.abs(rough - exact).max() < 0.05 * np.abs(exact).max()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jnp.sort(x, 1), "lacks the operation 'sort'.*JAX artifact"),
        (lambda x: x[:, [0, 1], [1, 0]], "'gather' with indices that pair up"),
    ],
)
def test_a_missing_operation_is_named_and_nothing_is_replaced(function, message, path):
    path.write_text("before")
    with pytest.raises(JaxcnnError, match=message):
        with_random_weights(nn.Lambda(function), (2, 2, 2)).export(path)
    assert path.read_text() == "before"


def test_a_missing_package_or_format_is_named(classifier, path, monkeypatch):
    with pytest.raises(JaxcnnError, match="Did you mean 'onnx'"):
        classifier.export(path, "onx")
    monkeypatch.delattr("jaxcnn.models.exchange.onnx.writing", raising=False)
    monkeypatch.delitem(sys.modules, "jaxcnn.models.exchange.onnx.writing", raising=False)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(JaxcnnError, match=r"pip install 'jaxcnn\[onnx\]'"):
        classifier.export(path)
