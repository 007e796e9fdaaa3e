# How the micro-kernels name a tensor's type and a weight's format.

cimport numpy as np
from libc.math cimport rintf

from ..simd._quantized cimport (
    AS_FLOAT, AS_INT8, AS_INT32, AS_UINT8, BFLOAT16, FLOAT16, INT4, INT8, Element, WeightKind,
)


cdef inline Element element_of(np.ndarray t) noexcept:
    cdef int kind = np.PyArray_TYPE(t)
    if kind == np.NPY_FLOAT:
        return AS_FLOAT
    return AS_UINT8 if kind == np.NPY_UINT8 else AS_INT8 if kind == np.NPY_INT8 else AS_INT32


cdef inline WeightKind kind_of(format) except *:
    if format == "int8":
        return INT8
    return INT4 if format == "int4" else FLOAT16 if format == "float16" else BFLOAT16


cdef inline int zero_point(float level, int lowest) noexcept:
    """Round to one of the 256 numbers from `lowest`."""
    return <int>rintf(min(max(level, lowest), lowest + 255)) if level == level else 0
