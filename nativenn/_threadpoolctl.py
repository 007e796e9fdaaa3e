"""Letting threadpoolctl list and limit the ``native`` backend's threads."""

import threadpoolctl

from nativenn import __version__, _threads


class _Unlimited(int):
    """The thread count while there is no limit.

    threadpoolctl lifts a limit by setting the count that it read before, and this type tells that
    from a new limit.
    """


class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
    user_api = internal_api = "nativenn"
    filename_prefixes = ("_thread_pool",)
    check_symbols = ("nativenn_threads_started",)

    def get_version(self) -> str:
        return __version__

    def get_num_threads(self) -> int:
        return _threads.limit or _Unlimited(_threads.get_num_threads())

    def set_num_threads(self, count: int) -> None:
        lifted = isinstance(count, _Unlimited) or count < 1
        _threads.limit = None if lifted else min(count, _threads.MAX_THREADS)


def register() -> None:
    """Make the thread pool known to threadpoolctl."""
    threadpoolctl.register(_Controller)
