/* Products in 16-bit integers, which take half the instructions of float32's and are far cheaper to unpack.

   Inputs are rounded in groups of 64, each with a step of its own, to 13 bits or so: finer than float16's 11.
   So are Q4's levels and an I16 matrix. ggml's formats are integers already. The sum over a step's inputs is exact,
   and every path adds those sums in the same order, so a row's result does not depend on the rest of the batch. */

#define LARGEST_TOTAL 262000 /* of a group's inputs: times LARGEST_WEIGHT, it fits in 31 bits */
#define FEW_ROWS 3           /* up to here, unpacking in registers beats unpacking into a buffer */

typedef struct {
    int16_t *values; /* [group][row][GROUP] */
    float *steps;    /* [group][row] */
    float *halves;   /* [group][row][2], the sums of 32 inputs that Q4_K's floors multiply */
    long rows;
} Rounded;

INLINE long rounded_floats(long inputs) { return ceil_div(inputs, GROUP) * (GROUP / 2 + 3); }

/* memory: rows * rounded_floats(inputs) */
INLINE Rounded rounded_in(float *memory, long rows, long inputs) {
    long groups = rows * ceil_div(inputs, GROUP);
    return (Rounded){(int16_t *)memory, memory + groups * GROUP / 2, memory + groups * (GROUP / 2 + 1), rows};
}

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

static void round_row(const Rounded *to, long row, const float *x, long inputs, int with_halves) {
    for (long group = 0; group < inputs / GROUP; group++) {
        long at = group * to->rows + row;
        to->steps[at] = round_group(x + group * GROUP, INT16_MAX, to->values + at * GROUP);
        for (int half = 0; with_halves && half < 2; half++) {
            int32_t sum = 0;
            for (int i = 0; i < GROUP / 2; i++) sum += to->values[at * GROUP + half * GROUP / 2 + i];
            to->halves[2 * at + half] = sum * to->steps[at];
        }
    }
}

/* sums[rows][PANEL] += x[rows][run] @ w, from the input `first` of a group. `at` is the first row's group. */
INLINE void multiply_run(const int rows, const int format, const int run, const Levels *levels, const char *group,
                         int first, const vec *steps, const Rounded *x, long at, float *sums) {
    ivec totals[TILE_ROWS][PANEL_VECS] = {0};
    const Pair *inputs = (const Pair *)(x->values + at * GROUP);
    const float *x_steps = x->steps + at;
#pragma GCC unroll 2
    for (int eighth = first / 8; eighth < (first + run) / 8; eighth++) {
        if (format == I16) {
            UNROLL for (int pair = 0; pair < 4; pair++) {
                ivec weights[PANEL_VECS];
                UNROLL for (int v = 0; v < PANEL_VECS; v++) weights[v] = word_of(group, 1 + 4 * eighth + pair, v);
                UNROLL for (int r = 0; r < rows; r++) {
                    ivec input = splat_pair(inputs[r * GROUP / 2 + 4 * eighth + pair]);
                    UNROLL for (int v = 0; v < PANEL_VECS; v++)
                        totals[r][v] = add_pair_products(totals[r][v], input, weights[v], rows * PANEL_VECS);
                }
            }
            continue;
        }
        UNROLL for (int v = 0; v < PANEL_VECS; v++) {
            ivec weights[4];
            unpack_pairs(format, levels, group, eighth, v, weights);
            UNROLL for (int pair = 0; pair < 4; pair++)
                UNROLL for (int r = 0; r < rows; r++) {
                    ivec input = splat_pair(inputs[r * GROUP / 2 + 4 * eighth + pair]);
                    totals[r][v] = add_pair_products(totals[r][v], input, weights[pair], rows * PANEL_VECS);
                }
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < PANEL_VECS; v++) {
            float *to = sums + r * PANEL + v * LANES;
            store(to, fmadd(as_floats(totals[r][v]), splat(x_steps[r]) * steps[v], load(to)));
        }
}

/* Some rows against a group that is laid out as I16's. */
static __attribute__((noinline)) void multiply_unpacked(const char *group, int run, const vec *steps, const Rounded *x,
                                                        long at, long rows, float *sums) {
    while (rows) {
        long count = tile_height(rows);
#define TILE(rows) \
    case rows: \
        if (run == GROUP) multiply_run(rows, I16, GROUP, NULL, group, 0, steps, x, at, sums); \
        else \
            for (int half = 0; half < 2; half++) \
                multiply_run(rows, I16, GROUP / 2, NULL, group, half * GROUP / 2, steps + half * PANEL_VECS, x, at, sums); \
        break;
        switch (count) { TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) }
        at += count, sums += count * PANEL, rows -= count;
    }
}

/* `few` is the number of rows, or 0 for any number. */
INLINE void multiply_groups(const int format, const int few, const Matrix *m, const char *w, Rounded x, long row,
                            long rows, float *restrict sums) {
    const long size = bytes_of(format, GROUP, PANEL), run = run_of(format), groups = m->inputs / GROUP;
    const Levels levels = format == Q4 ? levels_of(m->code, splat(LARGEST_WEIGHT)) : (Levels){0};
    _Alignas(64) ivec unpacked[1 + GROUP / 2][PANEL_VECS];
    for (long group = 0, at = row; group < groups; group++, w += size, at += x.rows) {
        vec steps[2 * PANEL_VECS];
        UNROLL for (long line = 0; line < size; line += 64) __builtin_prefetch(w + AHEAD + line);
        UNROLL for (int i = 0; i < GROUP / run * PANEL_VECS; i++) steps[i] = step_of(format, w, i / PANEL_VECS, i % PANEL_VECS);
        if (few) {
            for (int part = 0; part < GROUP / run; part++)
                multiply_run(few, format, run, &levels, w, part * run, steps + part * PANEL_VECS, &x, at, sums);
        } else {
            for (int eighth = 0; format != I16 && eighth < 8; eighth++)
                UNROLL for (int v = 0; v < PANEL_VECS; v++) {
                    ivec pairs[4];
                    unpack_pairs(format, &levels, w, eighth, v, pairs);
                    UNROLL for (int pair = 0; pair < 4; pair++) unpacked[1 + 4 * eighth + pair][v] = pairs[pair];
                }
            multiply_unpacked(format == I16 ? w : (const char *)unpacked, run, steps, &x, at, rows, sums);
        }
        for (int i = 0; format == Q4_K && i < 2 * PANEL_VECS; i++) {
            vec floor = -floor_of(w, i / PANEL_VECS, i % PANEL_VECS);
            for (long r = 0; r < rows; r++) {
                float *to = sums + r * PANEL + i % PANEL_VECS * LANES;
                store(to, fmadd(floor, splat(x.halves[2 * (at + r) + i / PANEL_VECS]), load(to)));
            }
        }
    }
}

#define DEFINE_PRODUCT(format) \
    static void multiply_##format(const Matrix *m, const char *w, const Rounded *x, long row, long rows, float *sums) { \
        if (rows > FEW_ROWS || format == I16) multiply_groups(format, 0, m, w, *x, row, rows, sums); \
        else if (rows == 1) multiply_groups(format, 1, m, w, *x, row, 1, sums); \
        else if (rows == 2) multiply_groups(format, 2, m, w, *x, row, 2, sums); \
        else multiply_groups(format, 3, m, w, *x, row, 3, sums); \
    }
EACH_GROUPED(DEFINE_PRODUCT)

/* sums[rows][PANEL] += x[row : row + rows] @ one panel */
static void multiply_integer_panel(const Matrix *m, long panel, const Rounded *x, long row, long rows, float *sums) {
#define MULTIPLY(format) case format: return multiply_##format(m, panel_of(m, panel), x, row, rows, sums);
    switch (m->format) { EACH_GROUPED(MULTIPLY) }
}
