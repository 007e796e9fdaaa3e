/* The one source of the micro-kernels. setup.py compiles it per instruction set and float type,
 * and defines TABLE (the name to export), REAL_BITS, VECTOR_BYTES and TILE_VECTORS. */
#include "kernels.h"

#include "vector.h"

#include "adam.h"
#include "exponential.h"
#include "movement.h"
#include "product.h"
#include "reduction.h"
#include "window.h"

const Kernels TABLE = {
    .itemsize = sizeof(real),
    .tile_columns = TILE_COLUMNS,
    .strip = strip,
    .dots = dots,
    .transpose = transpose,
    .gather = gather,
    .scatter_add = scatter_add,
    .blend = blend,
    .window_max = window_max,
    .window_argmax = window_argmax,
    .window_mean = window_mean,
    .sum = sum,
    .dot = dot,
    .distance = distance,
    .largest = largest,
    .exp = map_exp,
    .exp_below = exp_below,
    .sigmoid = map_sigmoid,
    .tanh = map_tanh,
    .adam = adam,
};
