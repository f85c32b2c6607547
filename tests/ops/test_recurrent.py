import jax
import numpy as np
import pytest

from jaxcnn import ShapeError, ops
from tests.ops.oracle import assert_agree, assert_close, normal

WEIGHTS = normal((3, 20), (5, 20), 20, seed=3)


@pytest.mark.parametrize(("batch", "steps", "reverse"), [(2, 4, False), (1, 3, True), (3, 1, False)])
def test_lstm_matches_reference(batch, steps, reverse):
    def run(lib, x, h, c, *weights):
        return lib.lstm(x, *weights, initial=(h, c), reverse=reverse)

    assert_agree(run, *normal((batch, steps, 3), (batch, 5), (batch, 5)), *WEIGHTS)


def test_a_sequence_can_be_read_in_pieces():
    (x,), lstm = normal((2, 6, 3)), jax.jit(ops.lstm)
    first, memory = lstm(x[:, :3], *WEIGHTS)
    second, memory = lstm(x[:, 3:], *WEIGHTS, initial=memory)
    assert_close((np.concatenate([first, second], 1), memory), lstm(x, *WEIGHTS))


@pytest.mark.parametrize(
    ("shape", "weights", "initial", "message"),
    [
        ((2, 3), WEIGHTS, None, r"\(batch, time, channels\)"),
        ((2, 3, 7), WEIGHTS, None, "channels-first"),
        ((2, 7, 3), [WEIGHTS[0], WEIGHTS[1].T, WEIGHTS[2]], None, r"\(features, 4 \* features\)"),
        ((2, 7, 3), WEIGHTS, normal(5, 5), r"each \(2, 5\)"),
    ],
)
def test_the_mistake_is_named(shape, weights, initial, message):
    with pytest.raises(ShapeError, match=message):
        ops.lstm(np.ones(shape), *weights, initial=initial)
