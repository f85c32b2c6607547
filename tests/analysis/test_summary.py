import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxcnn
from jaxcnn import models, nn
from jaxcnn.analysis import summary


def gradient_field(model, shape):
    """The widest support of an output cell's gradient, with weights and inputs that cancel nothing."""
    blank = jax.eval_shape(lambda key: model.init(key, shape), jax.random.key(0))
    random = np.random.default_rng(0)
    weights = jax.tree.map(lambda w: random.uniform(0.1, 0.2, w.shape).astype("float32"), blank)
    x = random.uniform(0.1, 0.2, shape).astype("float32")
    with jaxcnn.backend("xla"):
        jacobian = jax.jit(jax.jacrev(lambda x: model.apply(*weights, x)[0][..., 0].ravel()))(x)
    cells = [np.argwhere(row) for row in np.asarray(jacobian)[:, 0].any(-1) if row.any()]
    field = tuple(np.max([np.ptp(found, axis=0) + 1 for found in cells], axis=0).tolist())
    return "whole input" if field == shape[1:-1] else field


def last(layers, shape):
    return summary(nn.Sequential(all=nn.Sequential(*layers)), shape)["all"]


@dataclasses.dataclass(frozen=True)
class ChannelsFirst(nn.Layer):
    def init(self, key, x):
        return {"kernel": jnp.ones((4, x.shape[-1], 3, 5))}, {}

    def apply(self, params, state, x, *, train=False, key=None):
        convolve = jax.checkpoint(lambda x: jax.lax.conv(x, params["kernel"], (1, 2), "SAME"))
        return convolve(x.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1), state


def to_depth(x):
    n, h, w, _ = x.shape
    return x.reshape(n, h // 2, 2, w // 2, 2, -1).swapaxes(2, 3).reshape(n, h // 2, w // 2, -1)


CASES = {
    "own layer": ([nn.Conv(2, 3), ChannelsFirst()], (1, 2)),
    "transposed": ([nn.Conv(2, 3, stride=2), nn.ConvTranspose(2, 4, stride=2)], (1, 1)),
    "nearest": ([nn.AvgPool(4), nn.Upsample(2), nn.Conv(2, 3)], (2, 2)),
    "linear": ([nn.AvgPool(2), nn.Upsample(2, method="linear")], (1, 1)),
    "blur": ([nn.BlurPool(), nn.Conv(2, 3, pad_mode="edge")], (2, 2)),
    "adaptive": ([nn.AdaptiveAvgPool((5, 4)), nn.Dense(3)], (3.2, 3)),
    "residual": ([nn.Residual(nn.SeparableConv(2, 5)), nn.BatchNorm(), nn.GELU()], (1, 1)),
    "branches": ([nn.Concat(nn.Conv(1, (1, 5)), nn.Conv(1, (3, 1))), nn.Conv(2, 1)], (1, 1)),
    "slice": ([nn.Conv(2, 3), nn.Lambda(lambda x: x[:, 1::3, :9]), nn.Conv(2, 2)], (3, 1)),
    "to depth": ([nn.Lambda(to_depth), nn.Conv(2, 3)], (2, 2)),
    "squeeze": ([nn.Conv(4, 3, stride=3), nn.SqueezeExcite()], (3, 3)),
    "group norm": ([nn.Conv(4, 1), nn.GroupNorm(2)], (1, 1)),
    "dense": ([nn.Conv(2, 1), nn.Flatten(), nn.Dense(2)], None),
}


@pytest.mark.parametrize("name", CASES)
def test_field_is_the_support_of_the_gradient(name):
    (layers, stride), shape = CASES[name], (1, 16, 12, 2)
    row = last(layers, shape)
    assert row.receptive_field == gradient_field(nn.Sequential(*layers), shape)
    assert row.stride == stride


@settings(max_examples=8)
@given(
    st.lists(
        st.tuples(*[st.integers(1, 3)] * 3, st.sampled_from(["same", "valid", "causal"])),
        min_size=1,
        max_size=3,
    )
)
def test_field_of_any_stack_of_convolutions(stack):
    layers = [nn.Conv(1, k, stride=s, dilation=d, padding=p) for k, s, d, p in stack]
    row = last(layers, (1, 90, 1))
    assert row.receptive_field == gradient_field(nn.Sequential(*layers), (1, 90, 1))
    assert row.stride == (np.prod([s for _, s, _, _ in stack]),)


def test_resnet18_has_its_published_figures():
    table = summary(models.create("resnet18", num_classes=1000), (1, 224, 224, 3))
    assert table.parameters == 11_689_512
    assert round(table.multiply_adds / 1e9, 3) == 1.814
    fields = [table[path].receptive_field for path in ("stem", "stage1", "stage2", "stage3", "stage4")]
    assert fields == [(11, 11), (43, 43), (99, 99), (211, 211), "whole input"]
    assert table["stage4"].stride == (32, 32)


def test_costs_follow_the_formulas():
    layers = (
        nn.Conv(8, 3, groups=2),
        nn.ConvTranspose(2, 3, stride=2),
        ChannelsFirst(),
        nn.Flatten(),
        nn.Dense(3),
    )
    table = summary(nn.Sequential(*layers), (5, 6, 6, 4))
    each = [36 * 8 * 9 * 2, 36 * 8 * 9 * 2, 12 * 6 * 4 * 15 * 2, 0, 288 * 3]
    assert [row.multiply_adds for row in table] == [5 * count for count in each]
    assert table.multiply_adds == 5 * sum(each)
    assert table["conv0"].memory == 5 * 36 * 8 * 4


def test_a_recurrence_counts_every_step():
    row = last([nn.AvgPool(2), nn.LSTM(4, return_sequences=True)], (1, 20, 3))
    assert (row.multiply_adds, row.receptive_field, row.stride) == (10 * 7 * 16, "whole input", (2,))


def test_what_cannot_be_known_is_said_so():
    def settle(x):
        return jax.lax.while_loop(lambda x: x.sum() > 1, lambda x: x @ jnp.eye(2) / 2, x)

    table = summary(nn.Sequential(nn.Conv(2, 3), nn.Lambda(settle), nn.Conv(2, 3)), (1, 8, 8, 2))
    assert [row.receptive_field for row in table] == [(3, 3), "unknown", "unknown"]
    assert [row.multiply_adds for row in table] == [2304, None, 2304]
    assert str(table).splitlines()[-1].split()[:3] == ["total", "76", "unknown"]


def test_no_weight_is_allocated():
    assert summary(nn.Dense(10**6, use_bias=False), (1, 10**6)).parameters == 10**12


@pytest.mark.parametrize(
    "name", ["unet", "cnn_lstm", *(pytest.param(n, marks=pytest.mark.slow) for n in models.names())]
)
def test_ready_made_models_leave_nothing_unknown(name):
    shape = {"cnn_lstm": (1, 12, 3), "unet": (1, 17, 17, 1)}.get(name, (1, 224, 224, 3))
    assert "unknown" not in str(summary(models.create(name, num_classes=3), shape))


def test_names_stay_text_and_depth_hides_rows():
    model = nn.Sequential(**{"<b>\x1b[2J": nn.Sequential(inner=nn.Dense(2))})
    table = summary(model, (1, 3))
    assert "&lt;b&gt;" in table._repr_html_()
    assert "<b>" not in table._repr_html_()
    assert "\x1b" not in str(table)
    assert "inner" in str(table)
    assert "inner" not in str(summary(model, (1, 3), depth=1))


@pytest.mark.parametrize("shape", [None, (28, 28, 1), (None, 28, 28, 1), (0, 4), "28"])
def test_a_bad_shape_is_refused(shape):
    with pytest.raises(jaxcnn.JaxcnnError, match="batch"):
        summary(nn.Conv(2, 3), shape)
