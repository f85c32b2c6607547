"""`python -m benchmarks.onnx_export [NAME ...]`: our ONNX export beside PyTorch's, both in ONNX Runtime.

Each model is timm's, with the same weights on both sides. Ours takes bytes and normalises them, and PyTorch's
is given floats that are ready.
"""

import argparse
import collections
import os
import tempfile
import warnings
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime would report its use over the network

import numpy as np
import onnx
import onnxruntime
import timm
import torch
from timm.models._hub import save_for_hf

import jaxcnn
from benchmarks.timing import Table, interleave
from jaxcnn.cores import CORES

NAMES = [
    "resnet50",
    "efficientnet_b0",
    "mobilenetv2_100",
    "mobilenetv3_large_100",
    "convnext_tiny",
    "regnety_008",
    "densenet121",
    "vgg11_bn",
    "inception_v3",
]


def exported(name: str, folder: Path) -> jaxcnn.data.Preprocessing:
    """Write both files, each with a free batch size."""
    torch.manual_seed(0)
    model = timm.create_model(name).eval().requires_grad_(False)
    for vector in (weights for weights in model.parameters() if weights.ndim == 1):
        vector.uniform_(0.1, 0.5)  # or an exporter could drop what starts as 0 or 1
    save_for_hf(model, folder, safe_serialization=True)
    trained = jaxcnn.pretrained(folder)
    trained.export(folder / "jaxcnn.onnx")
    height, width, channels = trained.preprocessing.shape
    example, free = torch.zeros(2, channels, height, width), [{0: torch.export.Dim("batch")}]
    torch.onnx.export(model, (example,), folder / "PyTorch.onnx", dynamic_shapes=free, verbose=False)
    return trained.preprocessing


def session(path: Path, optimised: Path | None = None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = CORES, 3
    options.optimized_model_filepath = str(optimised or "")
    return onnxruntime.InferenceSession(path, options)


def operators(path: Path) -> collections.Counter[str]:
    """What ONNX Runtime runs, after its own fusions."""
    session(path, optimised := path.with_suffix(".optimised.onnx"))
    return collections.Counter(
        node.op_type for node in onnx.load(optimised, load_external_data=False).graph.node
    )


def calls(folder: Path, steps: jaxcnn.data.Preprocessing, batch: int) -> dict:
    """A call of each model on the same images, once they are seen to agree."""

    def call(name: str, x: np.ndarray):
        runtime = session(folder / f"{name}.onnx")
        inputs = {runtime.get_inputs()[0].name: x}
        return lambda: runtime.run(None, inputs)[0]

    images = np.random.default_rng(0).integers(256, size=(batch, *steps.shape), dtype=np.uint8)
    floats = np.ascontiguousarray(np.moveaxis(steps.normalise(images), -1, 1))
    ours, theirs = call("jaxcnn", images), call("PyTorch", floats)
    expected = theirs()
    np.testing.assert_allclose(ours(), expected, atol=1e-4 * np.abs(expected).max())
    return {"jaxcnn": ours, "PyTorch": theirs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help="timm's architectures")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16], help="the batch sizes")
    parser.add_argument("--operators", action="store_true", help="count the operators, and time nothing")
    options = parser.parse_args()
    warnings.filterwarnings("ignore")
    print(f"{CORES} cores; onnxruntime {onnxruntime.__version__}, torch {torch.__version__}")
    table = None if options.operators else Table("exported model", ["jaxcnn"], ["PyTorch"])
    for name in options.names:
        with tempfile.TemporaryDirectory() as temporary:
            steps = exported(name, folder := Path(temporary))
            if table:
                for batch in options.batches:
                    table.add(f"{name}, batch {batch}", interleave(calls(folder, steps, batch)))
            else:
                calls(folder, steps, 1)
                ours, theirs = (operators(folder / f"{side}.onnx") for side in ("jaxcnn", "PyTorch"))
                print(f"{name}: {ours.total()} operators, and PyTorch's export has {theirs.total()}")
                print(
                    f"  ours alone: {dict(ours - theirs)}\n  PyTorch's alone: {dict(theirs - ours)}",
                    flush=True,
                )
    if table:
        table.close()


if __name__ == "__main__":
    main()
