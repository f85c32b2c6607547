"""Data sets, image files, batches and augmentation."""

from jaxcnn.data import augment
from jaxcnn.data.augment import Augmentation
from jaxcnn.data.dataset import Dataset, from_arrays, held_out
from jaxcnn.data.files import list_images
from jaxcnn.data.images import read_image
from jaxcnn.data.labels import encode_batch, task_of_batch
from jaxcnn.data.loading import load, load_held_out
from jaxcnn.data.losses import VOID
from jaxcnn.data.preprocessing import Preprocessing
from jaxcnn.data.several import SeveralInputs
from jaxcnn.data.splits import ArraySplit, FileSplit, Split
from jaxcnn.data.task import Heads, Task

__all__ = [
    "VOID",
    "ArraySplit",
    "Augmentation",
    "Dataset",
    "FileSplit",
    "Heads",
    "Preprocessing",
    "SeveralInputs",
    "Split",
    "Task",
    "augment",
    "encode_batch",
    "from_arrays",
    "held_out",
    "list_images",
    "load",
    "load_held_out",
    "read_image",
    "task_of_batch",
]
