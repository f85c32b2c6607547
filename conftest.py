"""Every test runs on two CPU devices, with implicit rank promotion turned into an error."""

import gc
import os

import jax
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")  # a GPU would round to TensorFloat-32

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime would report its use over the network

# Both save time in tracing and lowering, which is most of what the tests do.
gc.set_threshold(100_000)
jax.config.update("jax_traceback_in_locations_limit", 0)

settings.register_profile(
    "quick", max_examples=15, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=300, derandomize=False)
settings.register_profile("brief", settings.get_profile("quick"), max_examples=5)  # for a second platform
settings.register_profile("emulated", settings.get_profile("quick"), max_examples=2)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
