"""`python -m benchmarks [SUITE] [NETWORK ...]`: jaxcnn beside its peers. Run it on a quiet machine."""

import argparse
import os
import random
import warnings

import jax
import torch

from jaxcnn import models
from jaxcnn.cores import CORES
from jaxcnn.kernels.simd.target import TARGET

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # on a GPU, leave memory for PyTorch
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime would report its use over the network

from benchmarks import (
    accelerated,
    inference,
    input_pipeline,
    networks,
    operators,
    peers,
    processes,
    random_nets,
    steps,
    sweeps,
)


def training(names):
    networks.training(names, dtypes, options.compile, options.flax)


def families(suite):
    """A draw from the models that timm has too, or from those of them that the names match as patterns."""
    matches = {name for pattern in options.names or ["*"] for name in models.names(pattern)}
    names = [name for name in peers.in_timm() if name in matches] or parser.error("timm has none of those")
    suite(sorted(random.Random(options.seed).sample(names, min(len(names), options.count or 8))))


def infer(names):
    inference.inference(names, dtypes, options.compile)


def each_dtype(suite, *arguments):
    for dtype in dtypes:
        suite(options.names, dtype, *arguments)


SUITES = {
    "training": lambda: training(options.names),
    "inference": lambda: infer(options.names),
    "random": lambda: training(random_nets.names(options.seed, options.count or 14)),
    "family-training": lambda: families(training),
    "family-inference": lambda: families(infer),
    "activations": lambda: networks.activations(options.names),
    "compilation": lambda: each_dtype(processes.compilation),
    "accelerate": lambda: each_dtype(accelerated.libraries_beside_nn),
    "whole-step": lambda: each_dtype(accelerated.whole_steps),
    "operators": lambda: operators.operators(options.seed, options.count or 54),
    "vmap": lambda: each_dtype(sweeps.vmapped),
    "sweep": lambda: each_dtype(sweeps.sweeps, options.compile, options.fashion_mnist or "fashion_mnist"),
    "commands": lambda: processes.commands(
        {"fashion_mnist": options.fashion_mnist, "finetune": options.photos, "segmentation": options.camvid},
        options.compile,
    ),
    "memory": lambda: each_dtype(processes.memory),
    "input": input_pipeline.streaming,
    "startup": processes.startup,
    "hardware": lambda: each_dtype(processes.hardware),
    "gpu": lambda: sweeps.gpu(options.compile),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suite", nargs="?", default="training", choices=SUITES)
parser.add_argument("names", nargs="*", help="any that `models.create` takes, or random ones such as dense-7")
parser.add_argument("--dtype", default="float32", choices=[*steps.DTYPES, "both"], help="jaxcnn's precision")
parser.add_argument("--flax", action="store_true", help="time stock Flax in the training suites too")
parser.add_argument("--no-compile", dest="compile", action="store_false", help="leave out torch.compile")
parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="draws operators and nets")
parser.add_argument("--count", type=int, help="how many to draw")
parser.add_argument("--fashion-mnist", metavar="FOLDER", help="of gzipped IDX files")
parser.add_argument("--photos", metavar="FOLDER", help="with train/, validation/ and test/, to fine-tune on")
parser.add_argument("--camvid", metavar="FOLDER", help="of CamVid's images and masks, 256 by 192")
options = parser.parse_intermixed_args()
dtypes = steps.DTYPES if options.dtype == "both" else [options.dtype]
if options.suite == "commands" and not (options.fashion_mnist or options.photos or options.camvid):
    parser.error("commands needs --fashion-mnist, --photos or --camvid")

warnings.filterwarnings("ignore", module="torch|timm")
torch.set_num_threads(CORES)
print(f"{CORES} cores, {TARGET}; jax {jax.__version__}, torch {torch.__version__}; seed {options.seed}")
SUITES[options.suite]()
