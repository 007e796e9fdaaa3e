"""`parallel_for`, and the pool of threads behind it.

The caller cuts its tasks into chunks, gives each thread a queue of neighbouring ones, invites the
helpers and sets to work. Whoever empties its queue goes on with the others'. At the end, the caller
takes back each invitation that is still unanswered, so it never waits for a thread that the system
has not run. The cut depends only on the count of threads that was asked for, so who runs a chunk
changes no result.
"""

import os

from nativenn._cpus import on_all_cpus
from nativenn._threads import pool_limits

from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from ._posix cimport (
    Atomic, exchange, fegetenv, fenv_t, fesetenv, increment, load, pthread_atfork,
    pthread_cond_broadcast, pthread_cond_init, pthread_cond_t, pthread_cond_wait, pthread_create,
    pthread_join, pthread_mutex_init, pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock,
    pthread_t, relax, replace, sched_yield,
)
from ._ranges cimport CACHE_LINE, share

cdef enum:
    MAX_THREADS = 1024
    CHUNK_WORK = 4000000  # multiply-adds that a thread takes on at a time
    APART = 2 * CACHE_LINE  # bytes between what different threads write; lines are fetched in pairs
    # Waking a thread takes as long as many a kernel, so a wait polls first. Through most of that
    # time it gives way to any other thread that wants the core. Both are in nanoseconds.
    POLL = 1000000
    POLL_WITHOUT_YIELDING = 20000

cdef enum:  # a helper's states
    IDLE, INVITED, WORKING, DISMISSED

cdef struct Loop

cdef struct Helper:
    Atomic state, sleeping
    Loop* loop
    int rank  # in that loop; the caller's is 0
    char gap[APART]
    Atomic hired
    pthread_t thread
    pthread_mutex_t mutex
    pthread_cond_t changed  # wakes whoever sleeps until `state` changes
    char last_gap[APART]

cdef struct Queue:
    Atomic next
    Py_ssize_t end
    char gap[CACHE_LINE - 2 * 8]

cdef struct Loop:
    Body body
    const void* job
    Py_ssize_t tasks, chunks, stride
    char* scratch
    int threads
    fenv_t mode  # the caller's rounding and treatment of subnormals
    Queue* queues

# The GIL guards these variables, and the hiring of a helper.
cdef Helper helpers[MAX_THREADS]
cdef public int started "nativenn_threads_started" = 0  # threadpoolctl knows the library by it
cdef int most_shared, most


cdef int parallel_for(
    Body body, const void* job, Py_ssize_t tasks, int threads, Scratch scratch=None, double work=0
) except -1:
    """Run `body` over all tasks, without the GIL. Each thread gets its own part of `scratch`.

    With much `work`, in multiply-adds, the chunks are smaller, and a quicker core takes more.
    """
    cdef Helper* crew[MAX_THREADS]
    cdef Loop loop
    loop.body, loop.job, loop.tasks = body, job, tasks
    loop.scratch = NULL if scratch is None else scratch.aligned
    loop.stride = 0 if scratch is None else scratch.stride
    threads = min(threads, tasks)
    if threads > 1:
        loop.chunks = <Py_ssize_t>min(work / CHUNK_WORK, <double>tasks)
        if loop.chunks < 4 * threads:
            loop.chunks = threads
        loop.threads = 1 + hire(crew, threads - 1)
        with nogil:
            lead(&loop, crew)
    elif tasks:
        with nogil:
            body(job, Range(0, tasks), loop.scratch)
    return 0


cdef void lead(Loop* loop, Helper** crew) noexcept nogil:
    cdef Queue queues[MAX_THREADS]
    cdef Range own
    cdef int i
    loop.queues = queues
    fegetenv(&loop.mode)
    for i in range(loop.threads):
        own = share(loop.chunks, loop.threads, i)
        queues[i].next.value, queues[i].end = own.start, own.start + own.size
    for i in range(loop.threads - 1):
        crew[i].loop, crew[i].rank = loop, i + 1
        announce(crew[i], INVITED)
    run_chunks(loop, 0)
    for i in range(loop.threads - 1):
        if not replace(&crew[i].state, INVITED, IDLE):
            wait_while(crew[i], WORKING)
        exchange(&crew[i].hired, False)


cdef void* serve(void* argument) noexcept nogil:
    cdef Helper* helper = <Helper*>argument
    while wait_while(helper, IDLE) != DISMISSED:
        if replace(&helper.state, INVITED, WORKING):
            fesetenv(&helper.loop.mode)
            run_chunks(helper.loop, helper.rank)
            announce(helper, IDLE)
    return NULL


cdef void run_chunks(const Loop* loop, int rank) noexcept nogil:
    """A thread starts with its own queue, so that data stays on the core that last wrote it."""
    cdef char* scratch = loop.scratch + rank * loop.stride if loop.scratch else NULL
    cdef Queue* queue
    cdef Py_ssize_t chunk
    cdef int i
    for i in range(loop.threads):
        queue = loop.queues + (rank + i) % loop.threads
        while load(&queue.next) < queue.end:
            chunk = increment(&queue.next)
            if chunk < queue.end:
                loop.body(loop.job, share(loop.tasks, loop.chunks, chunk), scratch)


cdef void announce(Helper* helper, int state) noexcept nogil:
    exchange(&helper.state, state)
    if load(&helper.sleeping):
        pthread_mutex_lock(&helper.mutex)
        exchange(&helper.sleeping, False)
        pthread_mutex_unlock(&helper.mutex)
        pthread_cond_broadcast(&helper.changed)


cdef int wait_while(Helper* helper, int state) noexcept nogil:
    """Return the next state. After waking in vain it polls again, since more loops may follow."""
    cdef long since = nanoseconds(), waited
    cdef int now = load(&helper.state)
    while now == state:
        waited = nanoseconds() - since
        if waited < POLL_WITHOUT_YIELDING:
            relax()
        elif waited < POLL:
            sched_yield()
        else:
            pthread_mutex_lock(&helper.mutex)
            exchange(&helper.sleeping, True)
            if load(&helper.state) == state:
                pthread_cond_wait(&helper.changed, &helper.mutex)
            pthread_mutex_unlock(&helper.mutex)
            since = nanoseconds()
        now = load(&helper.state)
    return now


cdef inline long nanoseconds() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec * 1000000000 + now.tv_nsec


cdef int hire(Helper** crew, int wanted) except -1:
    """Take up to so many helpers that no other caller has, and return how many there are.

    The pool grows to serve one call in full, and several at once only while they leave CPUs idle.
    """
    cdef int room = min(max(wanted, most_shared), most) - started, found = 0, i
    if room > 0:
        for i in range(started):
            found += not load(&helpers[i].hired)
        if found < wanted:
            start(started + min(wanted - found, room))
    found = 0
    for i in range(started):
        if found < wanted and not load(&helpers[i].hired):
            exchange(&helpers[i].hired, True)
            crew[found] = &helpers[i]
            found += 1
    return found


cdef int start(int count) except -1:
    """Grow the pool to `count` helpers, or for good to as many as the system grants."""
    global most, started
    cdef Helper* helper
    with on_all_cpus():
        while started < count:
            helper = &helpers[started]
            helper.state.value, helper.sleeping.value, helper.hired.value = IDLE, False, False
            pthread_mutex_init(&helper.mutex, NULL)
            pthread_cond_init(&helper.changed, NULL)
            if pthread_create(&helper.thread, NULL, serve, helper):
                most = started
                break
            started += 1
    return 0


def _dismiss():
    """End the helpers, unless one is at work: Python warns of a fork among several threads."""
    cdef int i
    for i in range(started):
        if load(&helpers[i].hired):
            return
    for i in range(started):
        announce(&helpers[i], DISMISSED)
        pthread_join(helpers[i].thread, NULL)
    forget()


cdef void forget() noexcept nogil:
    global started
    started = 0


most_shared, most = (threads - 1 for threads in pool_limits())
os.register_at_fork(before=_dismiss)
pthread_atfork(NULL, NULL, forget)
