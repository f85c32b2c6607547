"""Inference of whole networks, beside PyTorch and the runtimes that take its ONNX export."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import onnxruntime
import openvino
import torch

import jaxcnn
from benchmarks import peers
from benchmarks.networks import TORCH_DTYPES, torch_modes
from benchmarks.steps import KEY, LARGE, batch_for, network
from benchmarks.timing import Contenders, interleave, tabulate
from jaxcnn.cores import CORES

SIZES = 1, 16
PEERS = {
    "float32": ["ONNX Runtime", "OpenVINO/float32", "ONNX Runtime or OpenVINO/float32", "PyTorch/float32"],
    "bfloat16": ["OpenVINO/bfloat16", "ONNX Runtime or OpenVINO/float32", "PyTorch"],
}


def inference(names: Sequence[str], dtypes: Sequence[str], compile: bool) -> None:
    """`Trained.predict` from and to NumPy arrays; and a jitted function that closes over its weights."""

    def rows():
        for name in names or LARGE:
            model = _settled(name)
            exported = _in_onnx(model, name)
            for size in SIZES:
                x = batch_for(name, size)[0]
                contenders = _ours(name, x, dtypes) | _runtimes(exported, x)
                for dtype in TORCH_DTYPES if "bfloat16" in dtypes else dtypes:
                    for mode, twin, inputs in torch_modes(model, x, compile):
                        contenders[f"PyTorch/{dtype}/{mode}"] = functools.partial(_run, twin, inputs, dtype)
                with torch.no_grad(), torch._inductor.config.patch(freezing=True):
                    yield f"{name}, batch {size}", interleave(contenders, rounds=4, turn=0.2, patience=2)

    tabulate("inference", rows(), ["predict", "jit"], {dtype: PEERS[dtype] for dtype in dtypes})


def _ours(name: str, x, dtypes: Sequence[str]) -> Contenders:
    model, _, classes, _ = network(name)
    weights, batch = jax.jit(lambda: model.init(KEY, x.shape))(), jnp.asarray(x)
    steps = jaxcnn.data.Preprocessing(x.shape[1:], dtype="float32", white=None)
    trained = jaxcnn.models.Trained(model, *weights, [str(label) for label in range(classes)], steps)

    def frozen(dtype: str):
        apply = jax.jit(lambda x: model.apply(*weights, x.astype(dtype))[0])
        return lambda: apply(batch).block_until_ready()

    predict = {f"predict/{dtype}": functools.partial(trained.predict, x, dtype=dtype) for dtype in dtypes}
    return predict | {f"jit/{dtype}": frozen(dtype) for dtype in dtypes}


def _settled(name: str) -> torch.nn.Module:
    """The twin with norms like a trained model's. Fresh ones fold to zeros, which an exporter drops."""
    model = peers.in_torch(name)
    for norm in model.modules():
        if hasattr(norm, "running_mean"):
            norm.momentum = 1
            torch.nn.init.uniform_(norm.weight, 0.5, 1)
            torch.nn.init.normal_(norm.bias, std=0.1)
    with torch.no_grad():
        model(peers.channels_first(batch_for(name, 2)[0]))
    return model.eval()


def _run(model: torch.nn.Module, x: torch.Tensor, dtype: str) -> torch.Tensor:
    with torch.autocast(x.device.type, torch.bfloat16, enabled=dtype == "bfloat16"):
        return model(x).cpu()


def _in_onnx(model: torch.nn.Module, name: str) -> bytes:
    x = peers.channels_first(batch_for(name, 2)[0]).contiguous()
    options = {"input_names": ["x"], "dynamic_shapes": ({0: "batch"},), "verbose": False}
    return torch.onnx.export(model, (x,), **options).model_proto.SerializeToString()


def _runtimes(exported: bytes, x) -> Contenders:
    """Each is compiled for this batch's size."""
    x, options = peers.channels_first(x).contiguous().numpy(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    options.add_free_dimension_override_by_name("batch", len(x))
    session = onnxruntime.InferenceSession(exported, options)
    contenders = {"ONNX Runtime": functools.partial(session.run, None, {"x": x})}
    core = openvino.Core()
    (model := core.read_model(exported)).reshape(list(x.shape))
    for dtype, hint in {"float32": "f32", "bfloat16": "bf16"}.items():
        settings = {"INFERENCE_PRECISION_HINT": hint, "INFERENCE_NUM_THREADS": CORES}
        contenders[f"OpenVINO/{dtype}"] = functools.partial(core.compile_model(model, "CPU", settings), x)
    return contenders
