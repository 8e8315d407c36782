/* Builds one instruction set's kernels, as `const pt_kernels TABLE` named NAME. */
#include "elementwise.h"
#include "kquants.h"
#include "panels.h"
#include "pruned.h"
#include "rows.h"
#include "sweep.h"

const pt_kernels TABLE = {
    .name = NAME,
    .prepare = prepare,
    .product = product,
    .accumulate = accumulate,
    .prepare_row = prepare_row,
    .row_dots = row_dots,
    .row_sums = row_sums,
    .pruned_product = pruned_product,
    .activate = activate,
    .softmax = softmax,
    .normalise = normalise,
    .narrow = narrow,
    .sum_words = sum_words,
};
