"""Data sets, image files, batches and augmentation."""

from jaxcnn.data import augment
from jaxcnn.data.augment import Augmentation
from jaxcnn.data.dataset import Dataset, from_arrays
from jaxcnn.data.images import list_images, read_image
from jaxcnn.data.loading import load, load_held_out
from jaxcnn.data.preprocessing import Preprocessing
from jaxcnn.data.splits import ArraySplit, FileSplit, Split

__all__ = [
    "ArraySplit",
    "Augmentation",
    "Dataset",
    "FileSplit",
    "Preprocessing",
    "Split",
    "augment",
    "from_arrays",
    "list_images",
    "load",
    "load_held_out",
    "read_image",
]
