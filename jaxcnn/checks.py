"""Checks on settings, which a sweep may trace."""

from numbers import Integral, Real
from typing import Any

from jax import Array

from jaxcnn.errors import JaxcnnError


def check_count(name: str, value: object) -> None:
    """Refuse a setting that is not a positive whole number."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise JaxcnnError(f"{name}={value!r} must be a whole number, 1 or more.")


def check_range(name: str, value: Any, low: float, high: float) -> None:
    """Refuse a number outside its range. A traced one, as in a sweep, cannot be checked."""
    if not isinstance(value, Array) and not (isinstance(value, Real) and low <= float(value) <= high):
        raise JaxcnnError(f"{name}={value!r} must be a number from {low} to {high}.")


def is_off(rate: Any) -> bool:
    """Whether a setting is known to be zero or absent. A traced one could be anything."""
    return not isinstance(rate, Array) and not rate
