/* Single layers, for a model whose own code runs between them. See layer_kinds.py for the structs. */
#include <math.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "vector.h"

#define PARALLEL_FROM 32768 /* numbers; for fewer, waking a thread costs more than it saves */

/* place: where its block table starts, or its state's slot */
typedef struct { int64_t row, count, position, place; } Chunk;
typedef struct { float *data; int64_t head_stride, row_stride; } Heads;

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

/* RoPE in place on the first `width` numbers of each head of q and of k. cos, sin: [rows][width] */
void hub_rotate(const Heads qk[2], long q_heads, long k_heads, long rows, const float *cos, const float *sin, long width,
                int threads) {
#pragma omp parallel for num_threads(threads) if (rows * q_heads * width >= PARALLEL_FROM)
    for (long row = 0; row < rows; row++)
        for (long head = 0; head < q_heads + k_heads; head++) {
            const Heads *of = &qk[head >= q_heads];
            float *x = of->data + row * of->row_stride + (head < q_heads ? head : head - q_heads) * of->head_stride;
            for (long i = 0, half = width / 2; i < half; i++) {
                float low = x[i], high = x[half + i];
                x[i] = low * cos[row * width + i] - high * sin[row * width + i];
                x[half + i] = high * cos[row * width + half + i] + low * sin[row * width + half + i];
            }
        }
}
