"""`python -m benchmarks [SUITE] [NETWORK ...]`: jaxcnn beside its peers. Run it on a quiet machine."""

import argparse
import os
import random
import warnings

import jax
import torch

from jaxcnn.cores import CORES
from jaxcnn.kernels.host import TARGET

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # on a GPU, leave memory for PyTorch

from benchmarks import accelerated, input_pipeline, networks, operators, processes, sweeps

SUITES = {
    "training": lambda: networks.training(options.names, options.compile),
    "accelerate": lambda: accelerated.libraries_beside_nn(options.names),
    "whole-step": lambda: accelerated.whole_steps(options.names),
    "inference": lambda: networks.inference(options.names, options.compile),
    "operators": lambda: operators.operators(options.seed, options.count),
    "vmap": lambda: sweeps.vmapped(options.names),
    "sweep": lambda: sweeps.sweeps(options.names, options.compile, options.fashion_mnist or "fashion_mnist"),
    "commands": lambda: processes.commands(
        {"fashion_mnist": options.fashion_mnist, "finetune": options.photos, "segmentation": options.camvid}
    ),
    "memory": lambda: processes.memory(options.names),
    "input": input_pipeline.streaming,
    "startup": processes.startup,
    "hardware": lambda: processes.hardware(options.names),
    "gpu": lambda: sweeps.gpu(options.compile),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suite", nargs="?", default="training", choices=SUITES)
parser.add_argument("names", nargs="*", help=f"among {', '.join(networks.NETWORKS)}")
parser.add_argument("--no-compile", dest="compile", action="store_false", help="leave out torch.compile")
parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="draws the operators")
parser.add_argument("--count", type=int, default=54, help="how many operators to draw")
parser.add_argument("--fashion-mnist", metavar="FOLDER", help="of gzipped IDX files")
parser.add_argument("--photos", metavar="FOLDER", help="with train/, validation/ and test/, to fine-tune on")
parser.add_argument("--camvid", metavar="FOLDER", help="of CamVid's images and masks, 256 by 192")
options = parser.parse_args()
if options.suite == "commands" and not (options.fashion_mnist or options.photos or options.camvid):
    parser.error("commands needs --fashion-mnist, --photos or --camvid")

warnings.filterwarnings("ignore", module="torch|timm")
torch.set_num_threads(CORES)
print(f"{CORES} cores, {TARGET}; jax {jax.__version__}, torch {torch.__version__}")
SUITES[options.suite]()
