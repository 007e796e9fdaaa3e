"""The passes that match patterns of operations, and the order of all passes."""

from nativenn._graph.passes import PASSES
from nativenn._graph.passes.common_subexpressions import merge_common_subexpressions
from nativenn._graph.passes.constant_folding import fold_constants
from nativenn._graph.passes.dead_code import remove_dead_code
from nativenn.ops._passes.batch_norm import fold_batch_norm
from nativenn.ops._passes.bodies import optimise_bodies
from nativenn.ops._passes.byte_results import hand_over_bytes
from nativenn.ops._passes.channels_last import channels_last
from nativenn.ops._passes.elementwise_chains import fuse_elementwise
from nativenn.ops._passes.epilogue import fuse_epilogue
from nativenn.ops._passes.given_levels import use_given_levels
from nativenn.ops._passes.optional_results import drop_optional_results
from nativenn.ops._passes.packing import pack_conv_filters, pack_matrices
from nativenn.ops._passes.pooling_gradients import mask_before_unpooling, sum_before_unpooling
from nativenn.ops._passes.quantized import use_quantized_kernels, widen_by_lookup

PASSES += [
    merge_common_subexpressions,
    remove_dead_code,
    # Folding would turn the levels into floats.
    use_given_levels,
    fold_constants,
    drop_optional_results,
    mask_before_unpooling,
    sum_before_unpooling,
    remove_dead_code,
    fold_batch_norm,
    channels_last,
    # A body takes in its quantised weights, before those become floats.
    optimise_bodies,
    use_quantized_kernels,
    widen_by_lookup,
    # Only a packed product has the whole epilogue, and only plain filters can take in a scale.
    pack_matrices,
    fuse_epilogue,
    hand_over_bytes,
    pack_conv_filters,
    # The rewrites compute new values from weights and constants.
    merge_common_subexpressions,
    fold_constants,
    fuse_elementwise,
]
