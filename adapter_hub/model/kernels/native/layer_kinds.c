/* Single layers, for a model whose own code runs between them. See layer_kinds.py for the structs. */
#include <math.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "vector.h"

#define PARALLEL_FROM 32768 /* numbers; for fewer, waking a thread costs more than it saves */

/* place: where its block table starts, or its state's slot */
typedef struct { int64_t row, count, position, place; } Chunk;

INLINE float sum_of_squares(const float *x, long size) {
    vec squares = splat(0);
    for (long i = 0; i < size; i += LANES) squares = fmadd(load(x + i), load(x + i), squares);
    return sum_lanes(squares);
}

#include "delta_net.h"
#include "paged.h"

void hub_rms_norm(const float *x, const float *gain, float *y, long rows, long size, float epsilon, int threads) {
#pragma omp parallel for num_threads(threads) if (rows * size >= PARALLEL_FROM)
    for (long row = 0; row < rows; row++) {
        vec scale = splat(1 / sqrtf(sum_of_squares(x + row * size, size) / size + epsilon));
        for (long i = 0; i < size; i += LANES) store(y + row * size + i, load(x + row * size + i) * scale * load(gain + i));
    }
}
