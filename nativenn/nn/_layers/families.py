"""Every built-in layer, as an attribute. Importing this registers them all for checkpoints."""

from nativenn.nn._layers import (  # noqa: F401
    activation,
    attention,
    containers,
    conv,
    embedding,
    gpt,
    linear,
    norm,
    pool,
    recurrent,
    shape,
    transformer,
)
from nativenn.nn._layers.base import BUILT_IN

globals().update(BUILT_IN)
