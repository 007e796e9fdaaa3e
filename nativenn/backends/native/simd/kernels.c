/* The one source of the micro-kernels. setup.py compiles it per instruction set and float type,
 * and defines TABLE (the name to export), REAL_BITS, VECTOR_BYTES and TILE_VECTORS. */
#include "kernels.h"

#include "vector.h"

#include "activation.h"
#include "adam.h"
#include "attention.h"
#include "dropout.h"
#include "functions.h"
#include "movement.h"
#include "norm.h"
#include "product.h"
#include "panel.h"
#include "recurrent.h"
#include "reduction.h"
#include "batch_norm.h"
#include "window.h"
#include "winograd.h"
#if REAL_BITS == 32
#include "magnitudes.h"
#endif
#include "depthwise.h"

const Kernels TABLE = {
    .itemsize = sizeof(real),
    .lanes = LANES,
    .tile_columns = TILE_COLUMNS,
    .tile_row = tile_row,
    .panel = panel,
    .lanewise = lanewise,
    .dots = dots,
    .depthwise_row = depthwise_row,
    .winograd = WINOGRAD,
#if REAL_BITS == 32
    .capped_sum = capped_sum,
    .survey = survey,
#endif
    .transpose = transpose,
    .fill = fill,
    .gather = gather,
    .scatter_add = scatter_add,
    .blend = blend,
    .window_max = window_max,
    .window_argmax = window_argmax,
    .window_mean = window_mean,
    .window_route = window_route,
    .window_credit = window_credit,
    .sum = sum,
    .dot = dot,
    .distance = distance,
    .largest = largest,
    .extreme = extreme,
    .find = find,
    .column_sums = column_sums,
    .column_extremes = column_extremes,
    .functions = FUNCTIONS,
    .exp = map_exp,
    .log1p = map_log1p,
    .exp_below = exp_below,
    .add = map_add,
    .dropout = dropout,
    .drop_by = drop_by,
    .score_grads = score_grads,
    .deviations = deviations,
    .normalise = normalise,
    .norm_grad = norm_grad,
    .batch_sums = batch_sums,
    .batch_normalise = batch_normalise,
    .batch_grad = batch_grad,
    .steps = {{gru_step, gru_step_back}, {lstm_step, lstm_step_back}},
    .adam = adam,
};
