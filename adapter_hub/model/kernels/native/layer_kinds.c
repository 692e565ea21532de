/* Single layers, for a model whose own code runs between them. See layer_kinds.py for the structs. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "vector.h"
#include "team.h"
#include "calls.h"

/* place: where its block table starts, or its state's slot */
typedef struct { int64_t row, count, position, place; } Chunk;
typedef struct { int64_t count; Chunk each[]; } Chunks;
typedef struct { float *data; int64_t head_stride, row_stride; } Heads;

INLINE float sum_of_squares(const float *x, long size) {
    vec squares = splat(0);
    for (long i = 0; i < size; i += LANES) squares = fmadd(load(x + i), load(x + i), squares);
    return sum_lanes(squares);
}

INLINE vec silu(vec x) { return x / (splat(1) + exponential(-x)); }

#include "delta_net.h"
#include "elementwise.h"
#include "paged.h"

/* gain: null for none */
typedef struct { const float *x, *gain, *epsilon; float *y; int64_t rows, size; } Norm;

long hub_rms_norm(Worker *worker, const void *arguments, float *scratch) {
    if (!scratch) return 0;
    const Norm n = *(const Norm *)arguments;
    long together = ceil_div(TASK_NUMBERS, n.size);
    PHASE(worker, task, ceil_div(n.rows, together))
        for (long row = task * together; row < least(n.rows, (task + 1) * together); row++) {
            const float *x = n.x + row * n.size;
            vec scale = splat(1 / sqrtf(sum_of_squares(x, n.size) / n.size + *n.epsilon));
            for (long i = 0; i < n.size; i += LANES)
                store(n.y + row * n.size + i, load(x + i) * scale * (n.gain ? load(n.gain + i) : splat(1)));
        }
    return 0;
}

/* cos, sin: [rows][width] */
typedef struct { Heads qk[2]; int64_t q_heads, k_heads, rows; const float *cos, *sin; int64_t width; } Rotation;

/* RoPE in place on the first `width` numbers of each head of q and of k. */
long hub_rotate(Worker *worker, const void *arguments, float *scratch) {
    if (!scratch) return 0;
    const Rotation r = *(const Rotation *)arguments;
    PHASE(worker, row, r.rows) {
        const float *cos = r.cos + row * r.width, *sin = r.sin + row * r.width;
        for (long head = 0; head < r.q_heads + r.k_heads; head++) {
            const Heads *of = &r.qk[head >= r.q_heads];
            float *x = of->data + row * of->row_stride + (head < r.q_heads ? head : head - r.q_heads) * of->head_stride;
            for (long i = 0, half = r.width / 2; i < half; i++) {
                float low = x[i], high = x[half + i];
                x[i] = low * cos[i] - high * sin[i];
                x[half + i] = high * cos[half + i] + low * sin[half + i];
            }
        }
    }
    return 0;
}
