from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine

def adam_step(
    engine: Engine,
    dst: Array,
    grad: Array,
    moms: Array,
    vels: Array,
    max_vels: Array | None,
    step: float,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    decoupled: bool,
) -> None: ...
def sgd_step(
    engine: Engine,
    dst: Array,
    grad: Array,
    velocity: Array | None,
    lr: float,
    momentum: float,
    nesterov: bool,
    weight_decay: float,
) -> None: ...
