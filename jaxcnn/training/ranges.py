"""Ranges of a setting, for a sweep's random search."""

import dataclasses
import math

from jaxcnn.checks import check_range
from jaxcnn.errors import JaxcnnError


@dataclasses.dataclass(frozen=True)
class Uniform:
    """For random search: any number from `low` to `high`, each as likely."""

    low: float
    high: float

    def __post_init__(self) -> None:
        check_range("low", self.low, -math.inf, math.inf)
        check_range("high", self.high, self.low, math.inf)

    def at(self, share: float) -> float:
        """The number that this share of the draws lies below."""
        return self.low + share * (self.high - self.low)


class LogUniform(Uniform):
    """For random search: any number from `low` to `high`, each order of magnitude as likely."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low <= 0:
            raise JaxcnnError(f"a log-uniform range cannot start at {self.low}. Start it above zero.")

    def at(self, share: float) -> float:
        return self.low * (self.high / self.low) ** share
