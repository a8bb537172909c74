"""Reads what `tf.io.serialize_tensor` writes, without TensorFlow."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from google.protobuf.message import DecodeError
from tensorboardX.proto.tensor_pb2 import TensorProto

# By TensorFlow's number for a type: NumPy's type, and the field that may hold the values one by one.
_TYPES: dict[int, tuple[Any, str]] = {
    1: (np.float32, "float_val"),
    2: (np.float64, "double_val"),
    3: (np.int32, "int_val"),
    9: (np.int64, "int64_val"),
    14: (ml_dtypes.bfloat16, "half_val"),
    19: (np.float16, "half_val"),
}
_MOST_VALUES = 1 << 30


def parse_tensor(content: Any) -> np.ndarray:
    """The values, in float32. Raises `ValueError`."""
    try:
        tensor = TensorProto.FromString(content)
    except (DecodeError, TypeError):
        raise ValueError("it is not a serialized tensor") from None
    if tensor.dtype not in _TYPES:
        raise ValueError(f"it is not a serialized tensor of numbers (its type is number {tensor.dtype})")
    dtype, field = _TYPES[tensor.dtype]
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    count = math.prod(shape)
    if min(shape, default=1) < 1 or count > _MOST_VALUES:
        raise ValueError(f"its shape is {shape}")

    if tensor.tensor_content:
        values = np.frombuffer(tensor.tensor_content, dtype)
    else:
        values = _listed(getattr(tensor, field), dtype, count)
    if len(values) != count:
        raise ValueError(f"it has {len(values)} values, and the shape {shape}")
    return values.astype(np.float32, copy=False).reshape(shape)


def _listed(listed: Any, dtype: Any, count: int) -> np.ndarray:
    """A list that stops short goes on with its last value, and an empty one is zeros."""
    if np.dtype(dtype).itemsize == 2:  # Their bits are listed, as integers.
        values = np.array(listed, np.int32).astype(np.uint16).view(dtype)
    else:
        values = np.array(listed, dtype)
    if not len(values):
        return np.zeros(count, dtype)
    return np.pad(values, (0, max(count - len(values), 0)), mode="edge")
