/* Builds one instruction set's kernels, as `const pt_kernels TABLE` named NAME. */
#include "products.h"

#include "attention.h"
#include "elementwise.h"
#include "mixers.h"
#include "pruned.h"
#include "rows.h"
#include "sweep.h"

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
