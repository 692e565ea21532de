/* Single layers, for a model whose own code runs between them. See layer_kinds.py for the structs. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "vector.h"
#include "team.h"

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

typedef struct { const float *x, *gain; float *y; long rows, size; float epsilon; } Norm;

static void normalize_rows(Worker *worker, const void *context) {
    const Norm n = *(const Norm *)context;
    PHASE(worker, row, n.rows) {
        const float *x = n.x + row * n.size;
        vec scale = splat(1 / sqrtf(sum_of_squares(x, n.size) / n.size + n.epsilon));
        for (long i = 0; i < n.size; i += LANES) store(n.y + row * n.size + i, load(x + i) * scale * load(n.gain + i));
    }
}

void hub_rms_norm(const float *x, const float *gain, float *y, long rows, long size, float epsilon, int threads) {
    run_team(rows * size >= PARALLEL_FROM ? threads : 1, normalize_rows, &(Norm){x, gain, y, rows, size, epsilon});
}

typedef struct { const Heads *qk; long q_heads, k_heads, rows; const float *cos, *sin; long width; } Rotation;

static void rotate_rows(Worker *worker, const void *context) {
    const Rotation r = *(const Rotation *)context;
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
}

/* RoPE in place on the first `width` numbers of each head of q and of k. cos, sin: [rows][width] */
void hub_rotate(const Heads qk[2], long q_heads, long k_heads, long rows, const float *cos, const float *sin, long width,
                int threads) {
    if (rows * q_heads * width < PARALLEL_FROM) threads = 1;
    run_team(threads, rotate_rows, &(Rotation){qk, q_heads, k_heads, rows, cos, sin, width});
}
