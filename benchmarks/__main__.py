"""`python -m benchmarks [SUITE] [NETWORK ...]`: jaxcnn beside its peers. Run it on a quiet machine."""

import argparse
import random
import warnings

import jax
import torch

from benchmarks import networks, operators
from jaxcnn.kernels.host import CORES, TARGET

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suite", nargs="?", default="training", choices=["training", "inference", "operators"])
parser.add_argument("names", nargs="*", help=f"among {', '.join(networks.NETWORKS)}")
parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="draws the operators")
parser.add_argument("--count", type=int, default=54, help="how many operators to draw")
options = parser.parse_args()

warnings.filterwarnings("ignore", module="torch|timm")
torch.set_num_threads(CORES)
print(f"{CORES} cores, {TARGET}; jax {jax.__version__}, torch {torch.__version__}")
if options.suite == "operators":
    operators.operators(options.seed, options.count)
else:
    getattr(networks, options.suite)(options.names, not options.no_compile)
