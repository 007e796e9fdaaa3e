from libc.stdlib cimport getenv, atol
cdef inline Py_ssize_t knob(int i, Py_ssize_t value) noexcept nogil:
    cdef char name[3]
    name[0], name[1], name[2] = 75, 65 + i, 0
    cdef const char* text = getenv(name)
    return atol(text) if text else value
