cimport cython


@cython.final
cdef class Scratch:
    cdef char* memory
    cdef char* aligned
    cdef Py_ssize_t capacity, stride

    cdef inline char* part(self, Py_ssize_t index) noexcept nogil:
        return self.aligned + index * self.stride


cdef Scratch scratch_for(Py_ssize_t parts, Py_ssize_t size)
