"""The structs of XLA's FFI that the bridge uses, as jaxlib's `xla/ffi/api/c_api.h` names them.

Each lists its leading fields, up to the last that is needed: XLA only ever adds fields at the end.
"""

import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

WORD, INT = np.int64, np.int32  # a pointer, a size or an int64; an int or an enum
MAJOR_VERSION, MINOR_VERSION = 0, 3
METADATA_EXTENSION = 1
RESOURCE_EXHAUSTED = 8
BFLOAT16 = 16

STRUCTS: dict[str, np.dtype] = {}


def _struct(name: str, /, **fields: Any) -> np.dtype:
    STRUCTS[name] = np.dtype(list(fields.items()), align=True)
    return STRUCTS[name]


_HEAD = {"struct_size": WORD, "extension_start": WORD}
EXTENSION = _struct("XLA_FFI_Extension_Base|XLA_FFI_InternalExtension", struct_size=WORD, type=INT, next=WORD)
VERSION = _struct("XLA_FFI_Api_Version", **_HEAD, major_version=INT, minor_version=INT)
METADATA = _struct("XLA_FFI_Metadata", struct_size=WORD, api_version=VERSION, traits=INT, state_type_id=WORD)
METADATA_QUERY = _struct("XLA_FFI_Metadata_Extension", extension_base=EXTENSION, metadata=WORD)
BUFFER = _struct("XLA_FFI_Buffer", **_HEAD, dtype=INT, data=WORD, rank=WORD, dims=WORD)
ARGS = _struct("XLA_FFI_Args", **_HEAD, size=WORD, types=WORD, args=WORD)
RETS = _struct("XLA_FFI_Rets", **_HEAD, size=WORD, types=WORD, rets=WORD)
CALL_FRAME = _struct("XLA_FFI_CallFrame", **_HEAD, api=WORD, ctx=WORD, stage=INT, args=ARGS, rets=RETS)
CREATE_ERROR = _struct("XLA_FFI_Error_Create_Args", **_HEAD, message=WORD, errc=INT)
DESTROY_ERROR = _struct("XLA_FFI_Error_Destroy_Args", **_HEAD, error=WORD)
SCHEDULE = _struct("XLA_FFI_ThreadPool_Schedule_Args", **_HEAD, ctx=WORD, task=WORD, data=WORD)
COUNT_THREADS = _struct("XLA_FFI_ThreadPool_NumThreads_Args", **_HEAD, ctx=WORD, num_threads=WORD)
API = _struct(
    "XLA_FFI_Api",
    **_HEAD,
    api_version=VERSION,
    internal_api=WORD,
    XLA_FFI_Error_Create=WORD,
    _get_error_message=WORD,  # a leading underscore marks a field that is unused and whose name varies
    XLA_FFI_Error_Destroy=WORD,
    XLA_FFI_Handler_Register=WORD,
    XLA_FFI_Stream_Get=WORD,
    XLA_FFI_Type_Register=WORD,
    _get_context=WORD,
    XLA_FFI_State_Set=WORD,
    XLA_FFI_State_Get=WORD,
    XLA_FFI_DeviceMemory_Allocate=WORD,
    XLA_FFI_DeviceMemory_Free=WORD,
    XLA_FFI_ThreadPool_Schedule=WORD,
    XLA_FFI_ThreadPool_NumThreads=WORD,
)


def header() -> str:
    """The installed jaxlib's header, without comments."""
    return re.sub(r"//.*", "", Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8"))


def check(header: str) -> None:
    """Refuse a jaxlib whose structs are not these: a wrong guess would crash the process."""
    if not re.search(rf"#define XLA_FFI_API_MAJOR {MAJOR_VERSION}\b", header):
        raise NotImplementedError("this jaxlib has another major version of XLA's FFI")
    for name, struct in STRUCTS.items():
        body = re.search(rf"struct (?:{name}) {{(.*?)}}", header, re.DOTALL)
        theirs = re.findall(r"(\w+)\)?;", body[1]) if body else []
        ours = struct.names or ()
        if len(theirs) < len(ours) or any(a != b and a[0] != "_" for a, b in zip(ours, theirs, strict=False)):
            raise NotImplementedError(f"this jaxlib has another layout of {name}")
