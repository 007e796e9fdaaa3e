from ._ranges cimport Range
from ._scratch cimport Scratch

# Runs some tasks of a job. A body that is fused over the float types takes its scratch as
# `floating*`, even if it has none, since that is what lets `<Body>body[floating]` select it.
ctypedef void (*Body)(const void* job, Range tasks, char* scratch) noexcept nogil

cdef int parallel_for(
    Body body, const void* job, Py_ssize_t tasks, int threads, Scratch scratch=*, double work=*
) except -1
