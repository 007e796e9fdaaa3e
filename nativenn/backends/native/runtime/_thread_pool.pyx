"""`parallel_for`, and the pool of threads behind it.

The caller cuts its tasks into chunks, gives each thread a queue of neighbouring ones, invites a few
helpers and sets to work. Each of those invites a few more, so that the threads form a tree. Whoever
empties its queue goes on with the next ones. At the end, a thread takes back each invitation that
is still unanswered and does that helper's part, so nobody waits for a thread that the system has
not run. The chunks do not depend on which helpers come, so who runs one changes no result.
"""

import os

from nativenn._cpus import allowed_cores, on_all_cpus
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
    FAN_OUT = 8  # the helpers that a thread invites, and the empty queues that it passes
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
    bint hired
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
    Helper** crew  # by rank, from 1
    fenv_t mode  # the caller's rounding and treatment of subnormals
    Queue* queues

# The GIL guards these variables, and the hiring of a helper.
cdef Helper helpers[MAX_THREADS]
cdef public int started "nativenn_threads_started" = 0  # threadpoolctl knows the library by it
cdef int cpus, most_helpers
cdef int busy = 0  # the callers and helpers that are in a loop
cdef int least_chunks  # for each thread
cdef list timed_loops = None


cdef int parallel_for(
    Body body, const void* job, Py_ssize_t tasks, int threads, Scratch scratch=None, double work=0
) except -1:
    """Run `body` over all tasks, without the GIL. Each thread gets its own part of `scratch`.

    With much `work`, in multiply-adds, the chunks are smaller, and a quicker core takes more.
    """
    global busy
    cdef Helper* crew[MAX_THREADS]
    cdef Loop loop
    cdef int rank
    if not tasks:
        return 0
    loop.body, loop.job, loop.tasks, loop.chunks = body, job, tasks, 1
    loop.scratch = NULL if scratch is None else scratch.aligned
    loop.stride = 0 if scratch is None else scratch.stride
    threads = min(threads, tasks)
    if threads > 1:
        loop.chunks = <Py_ssize_t>min(work / CHUNK_WORK, <double>tasks)
        if loop.chunks < 4 * threads:
            loop.chunks = min(least_chunks * threads, tasks)
    if timed_loops is not None:
        return time_chunks(&loop, threads)
    loop.crew, loop.threads = crew, 1
    if threads > 1:
        # Beside other callers, a helper would only take a CPU from one of them.
        loop.threads += hire(crew + 1, min(threads, cpus - busy) - 1 if busy else threads - 1)
    busy += loop.threads
    with nogil:
        if loop.chunks == 1:
            body(job, Range(0, tasks), loop.scratch)
        else:
            lead(&loop)
    busy -= loop.threads
    for rank in range(1, loop.threads):
        crew[rank].hired = False
    return 0


cdef void lead(Loop* loop) noexcept nogil:
    cdef Queue queues[MAX_THREADS]
    cdef Range own
    cdef int rank
    loop.queues = queues
    fegetenv(&loop.mode)
    for rank in range(loop.threads):
        own = share(loop.chunks, loop.threads, rank)
        queues[rank].next.value, queues[rank].end = own.start, own.start + own.size
    take_part(loop, 0)


cdef void* serve(void* argument) noexcept nogil:
    cdef Helper* helper = <Helper*>argument
    while wait_while(helper, IDLE) != DISMISSED:
        if replace(&helper.state, INVITED, WORKING):
            fesetenv(&helper.loop.mode)
            take_part(helper.loop, helper.rank)
            announce(helper, IDLE)
    return NULL


cdef void take_part(Loop* loop, int rank) noexcept nogil:
    """Return when the queue of this rank is done, and those of all the ranks below it."""
    cdef int first = rank * FAN_OUT + 1, end = min(first + FAN_OUT, loop.threads), guest
    for guest in range(first, end):
        loop.crew[guest].loop, loop.crew[guest].rank = loop, guest
        announce(loop.crew[guest], INVITED)
    run_chunks(loop, rank)
    for guest in range(first, end):
        if replace(&loop.crew[guest].state, INVITED, IDLE):
            take_part(loop, guest)
    for guest in range(first, end):
        wait_while(loop.crew[guest], WORKING)


cdef void run_chunks(const Loop* loop, int rank) noexcept nogil:
    """A thread starts with its own queue, so that data stays on the core that last wrote it."""
    cdef char* scratch = loop.scratch + rank * loop.stride if loop.scratch else NULL
    cdef Queue* queue
    cdef Py_ssize_t chunk
    cdef int i, last_found = 0
    for i in range(loop.threads):
        if i > last_found + FAN_OUT:
            break
        queue = loop.queues + (rank + i) % loop.threads
        while load(&queue.next) < queue.end:
            chunk = increment(&queue.next)
            if chunk < queue.end:
                loop.body(loop.job, share(loop.tasks, loop.chunks, chunk), scratch)
                last_found = i


def time_loops(list loops):
    """Run every loop on its caller alone from now on, until this is called with None.

    Each loop adds a pair to `loops`: its count of threads, and the seconds that each chunk took.
    """
    global timed_loops
    timed_loops = loops


cdef int time_chunks(const Loop* loop, int threads) except -1:
    cdef list seconds = []
    cdef Py_ssize_t chunk
    cdef long start, taken
    for chunk in range(loop.chunks):
        start = nanoseconds()
        loop.body(loop.job, share(loop.tasks, loop.chunks, chunk), loop.scratch)
        taken = nanoseconds() - start
        seconds.append(taken * 1e-9)
    timed_loops.append((threads, seconds))
    return 0


cdef void announce(Helper* helper, int state) noexcept nogil:
    exchange(&helper.state, state)
    if load(&helper.sleeping):
        pthread_mutex_lock(&helper.mutex)
        exchange(&helper.sleeping, False)
        pthread_mutex_unlock(&helper.mutex)
        pthread_cond_broadcast(&helper.changed)


cdef int wait_while(Helper* helper, int state) noexcept nogil:
    """Return the next state. After waking in vain it polls again, since more loops may follow."""
    cdef int now = load(&helper.state)
    cdef long since = nanoseconds() if now == state else 0, waited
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
    cdef int room = min(max(wanted, cpus - 1), most_helpers) - started, found = 0, i
    if room > 0:
        for i in range(started):
            found += not helpers[i].hired
        if found < wanted:
            start(started + min(wanted - found, room))
    found = 0
    for i in range(started):
        if found < wanted and not helpers[i].hired:
            helpers[i].hired = True
            crew[found] = &helpers[i]
            found += 1
    return found


cdef int start(int count) except -1:
    """Grow the pool to `count` helpers, or for good to as many as the system grants."""
    global most_helpers, started
    cdef Helper* helper
    with on_all_cpus():
        while started < count:
            helper = &helpers[started]
            helper.state.value, helper.sleeping.value, helper.hired = IDLE, False, False
            pthread_mutex_init(&helper.mutex, NULL)
            pthread_cond_init(&helper.changed, NULL)
            if pthread_create(&helper.thread, NULL, serve, helper):
                most_helpers = started
                break
            started += 1
    return 0


def _dismiss():
    """End the helpers, unless one is at work: Python warns of a fork among several threads."""
    global started
    cdef int i
    for i in range(started):
        if helpers[i].hired:
            return
    for i in range(started):
        announce(&helpers[i], DISMISSED)
        pthread_join(helpers[i].thread, NULL)
    started = 0


cdef void forget() noexcept nogil:
    """After a fork, the child has none of the other threads."""
    global busy, started
    busy = started = 0


cpus, most_threads = pool_limits()
most_helpers = most_threads - 1
# With several chunks for each thread, the fast cores take over those that the slow ones leave.
least_chunks = 4 if any(core.slow for core in allowed_cores()) else 1
os.register_at_fork(before=_dismiss)
pthread_atfork(NULL, NULL, forget)
