"""Causal convolutions into an LSTM, for sequences."""

from collections.abc import Sequence

from jaxcnn import nn
from jaxcnn.models.families.blocks import classifier
from jaxcnn.models.families.family import Family


def cnn_lstm(
    num_classes: int = 1,
    widths: Sequence[int] = (32, 64),
    window: int = 3,
    hidden: int = 64,
    return_sequences: bool = False,
    dropout: float = 0.0,
) -> nn.Sequential:
    """`(batch, time, channels)` to `num_classes` outputs at the last step, or at every step.

    Each convolution doubles the dilation. No output depends on a later input, in training either.
    """
    convs = [nn.Conv(width, window, padding="causal", dilation=2**i) for i, width in enumerate(widths)]
    return nn.Sequential(
        *(layer for conv in convs for layer in (conv, nn.ReLU())),
        lstm=nn.LSTM(hidden, return_sequences=return_sequences),
        **classifier(num_classes, dropout),
    )


FAMILY = Family(cnn_lstm, {"cnn_lstm": {}})
