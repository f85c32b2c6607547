"""TOML and `--set` values in, library calls out."""

from jaxcnn.config.reading import read
from jaxcnn.config.running import train
from jaxcnn.config.schema import Config
from jaxcnn.config.sweeping import sweep

__all__ = ["Config", "read", "sweep", "train"]
