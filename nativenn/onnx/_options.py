"""ONNX Runtime's options for a session and for a run."""

from enum import IntEnum

from nativenn._arguments import integer


class GraphOptimizationLevel(IntEnum):
    """The values of ``SessionOptions.graph_optimization_level``. All give the same plan."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """The values of ``SessionOptions.execution_mode``. Nodes always run one after another."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    """The values of ``SessionOptions.execution_order``. All give the same order."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Options:
    """The settings that a session and a run both have."""

    logid = ""
    log_severity_level = -1
    log_verbosity_level = 0

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}

    def __setattr__(self, name: str, value: object) -> None:
        # A misspelt option would otherwise be ignored in silence.
        if not name.startswith("_") and not hasattr(self, name):
            raise AttributeError(f"{type(self).__name__} has no option {name!r}")
        super().__setattr__(name, value)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} has no entry {key!r}")
        return self._entries[key]


class SessionOptions(_Options):
    """ONNX Runtime's options for a session.

    ``intra_op_num_threads`` sets the threads of that session alone, and 0 leaves them to
    `nativenn.set_num_threads`. The options that tune ONNX Runtime's own machinery have no effect.
    """

    intra_op_num_threads = 0
    inter_op_num_threads = 0
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    execution_order = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena = True
    enable_mem_pattern = True
    enable_mem_reuse = True
    use_deterministic_compute = False
    use_per_session_threads = True
    enable_profiling = False
    profile_file_prefix = "onnxruntime_profile_"
    optimized_model_filepath = ""

    def __init__(self) -> None:
        super().__init__()
        self._lengths: dict[str, int] = {}

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Keep an entry for `get_session_config_entry`."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """Return an entry that was added."""
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, value: int) -> None:
        """Fix the free length that has this name."""
        self._lengths[name] = integer("SessionOptions", f"the length {name!r}", value, 0)


class RunOptions(_Options):
    """ONNX Runtime's options for a run. While ``terminate`` is set, no run with them starts."""

    terminate = False
    only_execute_path_to_fetches = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Keep an entry for `get_run_config_entry`."""
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """Return an entry that was added."""
        return self._entry(key)
