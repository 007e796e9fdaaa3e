"""Skipping a public method's checks, for a call whose signature has passed them before.

A signature is all that the checks look at: each tensor's type, shape and writability, which
tensors are the same object, and the exact type and value of each setting. A call has none if
a tensor is strided, empty or overlaps another, and then always takes the method itself.
"""

cimport cython
cimport numpy as np
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport Py_TYPE
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcmp, memcpy

cdef extern from "Python.h":
    bint PyUnicode_IS_ASCII(object)
    Py_ssize_t PyUnicode_GET_LENGTH(object)
    void* PyUnicode_DATA(object)
    object PyObject_VectorcallMethod(object name, PyObject** args, size_t count, PyObject* names)

cpdef enum:
    # Recording costs about ten checked calls, so a seed or a rate that changes must not start it.
    CALLS_BEFORE_RECORDING = 32
    MAX_SIGNATURES = 256  # for each method

cpdef enum:  # The steps that make a hook's arguments.
    CONSTANT
    ALLOCATE
    RESHAPE
    GROUP

cdef enum:  # What comes next in a signature.
    SINGLETON
    INTEGER
    REAL
    TEXT
    TUPLE
    LIST
    ARRAY

cdef enum:
    MAX_WORDS = 256
    MAX_OPERANDS = 32  # of a hook, with `self`

cdef struct Signature:
    Py_ssize_t size
    int64_t words[MAX_WORDS]

np.import_array()


def shortcut(method, record):
    """Wrap a public method. `record(backend, args, kwargs, tensors)` gives a `Recipe` or None."""
    # A signature's hash maps to its calls so far, then to its shortcut, or to None if it has none.
    cdef dict known = {}

    def call(*args, **kwargs):
        cdef Signature signature
        cdef list tensors = []
        if not describe_call(&signature, args, kwargs, tensors):
            return method(*args, **kwargs)
        key = hash_of(&signature)
        entry = known.get(key, 0)
        if type(entry) is Shortcut:
            if (<Shortcut>entry).serves(&signature, tensors):
                return (<Shortcut>entry).follow(args[0], tensors)
        elif entry is not None:
            if len(known) >= MAX_SIGNATURES:
                known.clear()
            if entry + 1 < CALLS_BEFORE_RECORDING:
                known[key] = entry + 1
            else:
                recipe = record(args[0], args[1:], kwargs, tensors)
                known[key] = None if recipe is None else new_shortcut(&signature, recipe)
        return method(*args, **kwargs)

    return call


@cython.final
cdef class Shortcut:
    """A signature, with the fields of its `Recipe`."""

    cdef bytes words
    cdef tuple limits, steps, arguments
    cdef object hook, result, backend_type

    cdef bint serves(self, Signature* signature, list tensors) except -1:
        """Compare signatures, and check labels and indices: the only values that a method reads."""
        cdef np.ndarray positions
        cdef uint64_t limit
        cdef Py_ssize_t i, size = signature.size * sizeof(int64_t)
        cdef bint outside = False
        if size != len(self.words) or memcmp(<char*>self.words, signature.words, size):
            return False
        for slot, given in self.limits:
            positions, limit = tensors[slot], given
            # Seen as unsigned, a negative value is huge.
            for i in range(np.PyArray_SIZE(positions)):
                outside |= (<uint64_t*>positions.data)[i] >= limit
        return not outside

    cdef follow(self, backend, list values):
        """Each step appends one value to the call's tensors, and may use those before it."""
        cdef PyObject* operands[MAX_OPERANDS]
        cdef Py_ssize_t i, count = len(self.arguments)
        for kind, first, second in self.steps:
            if <int>kind == CONSTANT:
                values.append(first)
            elif <int>kind == ALLOCATE:
                values.append(backend._empty(first, second))
            elif <int>kind == RESHAPE:
                values.append(values[<Py_ssize_t>first].reshape(second))
            else:
                values.append(tuple([values[<Py_ssize_t>slot] for slot in <tuple>first]))
        operands[0] = <PyObject*>backend
        for i in range(count):
            operands[1 + i] = <PyObject*>values[<Py_ssize_t>self.arguments[i]]
        loss = PyObject_VectorcallMethod(self.hook, operands, 1 + count, NULL)
        return float(loss) if self.result is None else values[<Py_ssize_t>self.result]


cdef Shortcut new_shortcut(Signature* signature, recipe):
    cdef Shortcut made = Shortcut()
    made.words = (<char*>signature.words)[: signature.size * sizeof(int64_t)]
    made.limits, made.steps, made.hook, made.arguments, made.result, made.backend_type = recipe
    return made if len(made.arguments) < MAX_OPERANDS else None


cdef Py_ssize_t hash_of(Signature* signature) noexcept:
    cdef uint64_t mixed = 0
    cdef Py_ssize_t i
    for i in range(signature.size):
        mixed = (mixed ^ mixed >> 32 ^ <uint64_t>signature.words[i]) * 0x9E3779B97F4A7C15ULL
    return mixed >> 34  # A small integer is quick to make, and `serves` settles collisions.


cdef bint describe_call(Signature* signature, tuple args, dict kwargs, list tensors) except -1:
    """Write a call's signature, and list its arrays in `tensors`. `args[0]` is the backend."""
    cdef Py_ssize_t i
    if not args:
        return False
    signature.size = 0
    # A shortcut holds on to the class, so no other class can take its address.
    put(signature, len(args), <Py_ssize_t>Py_TYPE(args[0]))
    for i in range(1, len(args)):
        if not describe(signature, args[i], tensors):
            return False
    for name, value in kwargs.items():
        if not (describe(signature, name, tensors) and describe(signature, value, tensors)):
            return False
    return True


cdef inline bint put(Signature* signature, int64_t kind, int64_t value) noexcept:
    if signature.size + 2 > MAX_WORDS:
        return False
    signature.words[signature.size] = kind
    signature.words[signature.size + 1] = value
    signature.size += 2
    return True


cdef bint put_block(Signature* signature, void* data, Py_ssize_t size) noexcept:
    cdef Py_ssize_t words = (size + 7) // 8
    if signature.size + words > MAX_WORDS:
        return False
    if words:
        signature.words[signature.size + words - 1] = 0
        memcpy(&signature.words[signature.size], data, size)
        signature.size += words
    return True


cdef bint describe(Signature* signature, value, list tensors) except -1:
    """Add one argument, and say if that was possible. The limit on words also ends a cycle."""
    cdef int overflow
    cdef int64_t whole
    cdef double real
    cdef Py_ssize_t length
    if np.PyArray_CheckExact(value):
        return describe_array(signature, <np.ndarray>value, tensors)
    if value is None or value is True or value is False:
        return put(signature, SINGLETON, <Py_ssize_t><void*>value)
    if type(value) is int:
        whole = PyLong_AsLongLongAndOverflow(value, &overflow)
        return not overflow and put(signature, INTEGER, whole)
    if type(value) is float:
        real = PyFloat_AS_DOUBLE(value)
        memcpy(&whole, &real, sizeof(real))
        return put(signature, REAL, whole)
    if type(value) is str and PyUnicode_IS_ASCII(value):
        length = PyUnicode_GET_LENGTH(value)
        return put(signature, TEXT, length) and put_block(signature, PyUnicode_DATA(value), length)
    if type(value) is not tuple and type(value) is not list:
        return False
    if not put(signature, TUPLE if type(value) is tuple else LIST, len(value)):
        return False
    for item in value:
        if not describe(signature, item, tensors):
            return False
    return True


cdef bint describe_array(Signature* signature, np.ndarray t, list tensors) except -1:
    cdef int kind = np.PyArray_TYPE(t)
    cdef Py_ssize_t size = np.PyArray_NBYTES(t), first = len(tensors), i
    cdef np.ndarray other
    if not (np.PyArray_ISCARRAY_RO(t) and np.PyTypeNum_ISNUMBER(kind) and size):
        return False
    for i in range(len(tensors)):
        other = <np.ndarray>tensors[i]
        if other is t:
            first = i
            break
        if t.data < other.data + np.PyArray_NBYTES(other) and other.data < t.data + size:
            return False
    tensors.append(t)
    cdef bint writable = np.PyArray_ISWRITEABLE(t)
    return (
        put(signature, ARRAY, first << 24 | t.ndim << 16 | kind << 8 | writable)
        and put_block(signature, t.shape, t.ndim * sizeof(np.npy_intp))
    )
