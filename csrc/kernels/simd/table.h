/* Builds one instruction set's kernels, as `const pt_kernels TABLE` named NAME. */
#include "strips.h"
#include "unpack.h"
#include "unpack_long.h"

#include "attention.h"
#include "dots.h"
#include "elementwise.h"
#include "long_panels.h"
#include "mixers.h"
#include "panels.h"
#include "pruned.h"
#include "rows.h"
#include "sweep.h"

#define ACCUMULATE_TILE accumulate_tile
#include "down.h"

const pt_kernels TABLE = {
    .name = NAME,
    .prepare = prepare,
    .product = product,
    .accumulate = accumulate,
    .accumulate_tiles = accumulate_tiles,
    .prepare_row = prepare_row,
    .row_dots = row_dots,
    .row_sums = row_sums,
    .pruned_product = pruned_product,
    .activate = activate,
    .sigmoid = sigmoid,
    .softmax = softmax,
    .normalise = normalise,
    .narrow = narrow,
    .attend = attend,
    .merge = merge,
    .delta_rule = delta_rule,
    .transposed_product = transposed_product,
    .sum_words = sum_words,
};
