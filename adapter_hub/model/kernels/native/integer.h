/* Matmuls in 16-bit integers, which take half the instructions of float32's and are far cheaper to unpack.

   Inputs are rounded in groups of 64, each with a step of its own, to 13 bits or so: finer than float16's 11.
   So are Q4's levels and an I16 matrix. The other formats are integers already. The sum over a step's inputs is exact,
   and every path adds those sums in the same order, so a row's result does not depend on the rest of the batch. */

#define LARGEST_TOTAL 262000 /* of a group's inputs: times LARGEST_WEIGHT, it fits in 31 bits */
#define LARGEST_INPUT (INT16_MAX - LARGEST_WEIGHT) /* so that an input plus a weight fits in 16 */
#define FEW_ROWS (LANES == 16 ? 4 : 2) /* up to here, unpacking in registers beats unpacking into a buffer */

typedef struct {
    int16_t *values; /* [group][row][GROUP] */
    float *steps;    /* [group][row] */
    float *halves;   /* [group][row][2], the sums of 32 inputs that Q4_K's floors multiply */
    Pair *correction;   /* [group][row], see winograd.h */
    long rows;
} Rounded;

INLINE long rounded_floats(long inputs) { return ceil_div(inputs, GROUP) * (GROUP / 2 + 4); }

/* memory: rows * rounded_floats(inputs) */
INLINE Rounded rounded_in(float *memory, long rows, long inputs) {
    long groups = rows * ceil_div(inputs, GROUP);
    float *steps = memory + groups * GROUP / 2;
    return (Rounded){(int16_t *)memory, steps, steps + groups, (Pair *)(steps + 3 * groups), rows};
}

INLINE void add_run(const int rows, ivec totals[][PANEL_VECS], const float *x_steps, const vec *steps, float *sums) {
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < PANEL_VECS; v++) {
            float *to = sums + r * PANEL + v * LANES;
            store(to, fmadd(as_floats(totals[r][v]), splat(x_steps[r]) * steps[v], load(to)));
        }
}

#ifdef WINOGRAD
#include "winograd.h"
#endif

/* Returns the step, which is not finite if a value is not. */
INLINE float round_group(const float *x, float largest, int16_t *out) {
    vec total = splat(0), most = splat(0);
    UNROLL for (int i = 0; i < GROUP; i += LANES) total += magnitude(load(x + i)), most = larger(most, magnitude(load(x + i)));
    float step = sum_lanes(total) * (1.0f / LARGEST_TOTAL), finest = max_lanes(most) * (1 / largest) + 1e-30f;
    if (step < finest) step = finest;
    vec factor = splat(1 / step);
    UNROLL for (int i = 0; i < GROUP; i += 2 * LANES)
        *(ivec *)(out + i) = narrowed(nearest(load(x + i) * factor), nearest(load(x + i + LANES) * factor));
    return step;
}

/* In the order in which `m` holds its inputs. */
static void round_row(const Rounded *to, long row, const float *x, const Matrix *m, int with_halves) {
    float sorted[GROUP];
    for (long group = 0; group < m->inputs / GROUP; group++) {
        long at = group * to->rows + row;
        if (m->order) gather_group(x, m->order + group * GROUP, sorted);
        to->steps[at] = round_group(m->order ? sorted : x + group * GROUP, LARGEST_INPUT, to->values + at * GROUP);
#ifdef WINOGRAD
        to->correction[at] = row_correction(to->values + at * GROUP);
#endif
        for (int half = 0; with_halves && half < 2; half++) {
            int32_t sum = 0;
            for (int i = 0; i < GROUP / 2; i++) sum += to->values[at * GROUP + half * GROUP / 2 + i];
            to->halves[2 * at + half] = sum * to->steps[at];
        }
    }
}

/* sums[rows][PANEL] += x[rows][GROUP] @ w[GROUP / 2][PANEL], in runs of so many pairs */
INLINE void multiply_pairs(const int rows, const Pair *x, const float *x_steps, const ivec *w, long run,
                           const vec *steps, float *sums) {
    for (const Pair *end = x + GROUP / 2; x < end; steps += PANEL_VECS) {
        ivec totals[TILE_ROWS][PANEL_VECS] = {0};
        const Pair *run_end = x + run;
        do {
            UNROLL for (int pair = 0; pair < 4; pair++, x++, w += PANEL_VECS)
                UNROLL for (int r = 0; r < rows; r++) {
                    ivec input = splat_pair(x[r * GROUP / 2]);
                    UNROLL for (int v = 0; v < PANEL_VECS; v++)
                        totals[r][v] = add_pair_products(totals[r][v], input, w[v], rows * PANEL_VECS);
                }
        } while (x < run_end);
        add_run(rows, totals, x_steps, steps, sums);
    }
}

/* Any number of rows against one group. `at` is the first row's place in x. */
static __attribute__((noinline)) void multiply_unpacked(const ivec *w, long run, const vec *steps, const Rounded *x,
                                                        long at, long rows, float *sums) {
    const Pair *pairs = (const Pair *)(x->values + at * GROUP);
    for (const float *x_steps = x->steps + at; rows;) {
        long count = tile_height(rows, TILE_ROWS);
#define TILE(rows) case rows: multiply_pairs(rows, pairs, x_steps, w, run / 2, steps, sums); break;
        switch (count) { TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) }
        pairs += count * GROUP / 2, x_steps += count, sums += count * PANEL, rows -= count;
    }
}

INLINE int32_t sum_of_run(const int16_t *values, const int count) {
    ivec total = {0};
    UNROLL for (int i = 0; i < count; i += 2 * LANES)
        total = add_halves(total, *(const ivec *)(values + i));
    return sum_lanes(as_floats(total)); /* exact, being under 2^24 */
}

/* The same for a few rows, straight from the codes. */
INLINE void multiply_packed(const int rows, const int format, const Levels *levels, const char *group,
                            const vec *steps, const Rounded *x, long at, float *sums) {
    const Pair *pairs = (const Pair *)(x->values + at * GROUP);
    for (int eighth = 0; eighth < 8; steps += PANEL_VECS) {
        ivec totals[FEW_ROWS][PANEL_VECS] = {0};
        /* Zero points come off the totals, which is the same sum for far less than taking them off each code. */
        UNROLL for (int r = 0; r < rows * has_zero_points(format); r++) {
            int32_t sum = sum_of_run(x->values + (at + r) * GROUP + 8 * eighth, run_of(format));
            UNROLL for (int v = 0; v < PANEL_VECS; v++) totals[r][v] = (word_of(group, eighth / 4, v) & 15) * -sum;
        }
        ROLLED for (int end = eighth + run_of(format) / 8; eighth < end; eighth++, pairs += 4) {
            fetch_eighth(format, group, eighth);
            UNROLL for (int v = 0; v < PANEL_VECS; v++) {
                ivec weights[4];
                if (has_zero_points(format)) unpack_codes(format, group, eighth, v, weights);
                else unpack_pairs(format, levels, group, eighth, v, weights);
                UNROLL for (int pair = 0; pair < 4; pair++)
                    UNROLL for (int r = 0; r < rows; r++) {
                        ivec input = splat_pair(pairs[r * GROUP / 2 + pair]);
                        totals[r][v] = add_pair_products(totals[r][v], input, weights[pair], rows * PANEL_VECS);
                    }
            }
        }
        add_run(rows, totals, x->steps + at, steps, sums);
    }
}

/* Any number of rows, from the codes of one group. */
INLINE void unpack_and_multiply(const int format, const Levels *levels, const char *group, const vec *steps,
                                const Rounded *x, long at, long rows, float *sums) {
    if (format == I16) {
        fetch_early(group + AHEAD, bytes_of(I16, GROUP, PANEL));
        return multiply_unpacked((const ivec *)group + PANEL_VECS, GROUP, steps, x, at, rows, sums);
    }
#ifdef WINOGRAD
    if (run_of(format) == GROUP) return multiply_by_winograd(format, levels, group, steps, x, at, rows, sums);
#endif
    _Alignas(64) ivec unpacked[GROUP / 2][PANEL_VECS];
    ROLLED for (int eighth = 0; eighth < 8; eighth++) {
        fetch_eighth(format, group, eighth);
        UNROLL for (int v = 0; v < PANEL_VECS; v++) {
            ivec pairs[4];
            unpack_pairs(format, levels, group, eighth, v, pairs);
            UNROLL for (int pair = 0; pair < 4; pair++) unpacked[4 * eighth + pair][v] = pairs[pair];
        }
    }
    multiply_unpacked(unpacked[0], run_of(format), steps, x, at, rows, sums);
}

/* `few` is the number of rows, or 0 for any number. */
INLINE void multiply_groups(const int format, const int few, const Matrix *m, const char *w, Rounded x, long row,
                            long rows, float *restrict sums) {
    const long size = bytes_of(format, GROUP, PANEL), run = run_of(format), groups = m->inputs / GROUP;
    const Levels levels = format == Q4 ? levels_of(m->code, splat(LARGEST_WEIGHT)) : (Levels){0};
    for (long group = 0, at = row; group < groups; group++, w += size, at += x.rows) {
        vec steps[2 * PANEL_VECS];
        UNROLL for (int i = 0; i < GROUP / run * PANEL_VECS; i++) steps[i] = step_of(format, w, i / PANEL_VECS, i % PANEL_VECS);
        if (few) multiply_packed(few, format, &levels, w, steps, &x, at, sums);
        else unpack_and_multiply(format, &levels, w, steps, &x, at, rows, sums);
        for (int i = 0; format == Q4_K && i < 2 * PANEL_VECS; i++) {
            vec floor = -floor_of(w, i / PANEL_VECS, i % PANEL_VECS);
            for (long r = 0; r < rows; r++) {
                float *to = sums + r * PANEL + i % PANEL_VECS * LANES;
                store(to, fmadd(floor, splat(x.halves[2 * (at + r) + i / PANEL_VECS]), load(to)));
            }
        }
    }
}

#define DEFINE_MATMUL(format) \
    static void multiply_##format(const Matrix *m, const char *w, const Rounded *x, long row, long rows, float *sums) { \
        if (rows > FEW_ROWS || format == I16) multiply_groups(format, 0, m, w, *x, row, rows, sums); \
        else if (rows == 1) multiply_groups(format, 1, m, w, *x, row, 1, sums); \
        else if (rows == 2) multiply_groups(format, 2, m, w, *x, row, 2, sums); \
        else if (rows == 3) multiply_groups(format, 3, m, w, *x, row, 3, sums); \
        else multiply_groups(format, 4, m, w, *x, row, 4, sums); \
    }
EACH_GROUPED(DEFINE_MATMUL)

/* sums[rows][PANEL] += x[row : row + rows] @ one panel */
static void multiply_integer_panel(const Matrix *m, long panel, const Rounded *x, long row, long rows, float *sums) {
#define MULTIPLY(format) case format: return multiply_##format(m, panel_of(m, panel), x, row, rows, sums);
    switch (m->format) { EACH_GROUPED(MULTIPLY) }
}
