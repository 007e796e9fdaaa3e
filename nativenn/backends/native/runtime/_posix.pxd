# What the thread pool takes from the system.

cdef extern from "atomics.h" nogil:
    ctypedef struct Atomic:
        Py_ssize_t value

    Py_ssize_t load(Atomic*) noexcept
    Py_ssize_t exchange(Atomic*, Py_ssize_t) noexcept
    Py_ssize_t increment(Atomic*) noexcept
    bint replace(Atomic*, Py_ssize_t old, Py_ssize_t) noexcept
    void relax() noexcept

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_cond_t:
        pass

    int pthread_create(pthread_t*, void*, void* (*)(void*) noexcept nogil, void*) noexcept
    int pthread_join(pthread_t, void**) noexcept
    int pthread_atfork(void*, void*, void (*)() noexcept nogil) noexcept
    int pthread_mutex_init(pthread_mutex_t*, void*) noexcept
    int pthread_mutex_lock(pthread_mutex_t*) noexcept
    int pthread_mutex_unlock(pthread_mutex_t*) noexcept
    int pthread_cond_init(pthread_cond_t*, void*) noexcept
    int pthread_cond_wait(pthread_cond_t*, pthread_mutex_t*) noexcept
    int pthread_cond_broadcast(pthread_cond_t*) noexcept

cdef extern from "<sched.h>" nogil:
    int sched_yield() noexcept

cdef extern from "<fenv.h>" nogil:
    ctypedef struct fenv_t:
        pass

    int fegetenv(fenv_t*) noexcept
    int fesetenv(const fenv_t*) noexcept
