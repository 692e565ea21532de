/* The head for rows that need only their largest logit, as greedy decoding does. Part of decoder.c.

   A sketch of the head in 4 bits gives each logit an upper bound, and the head itself is read only for the panels
   that may hold the largest. Those get the very bits that the whole matmul gives, and the others -inf.

   A bound covers three kinds of rounding:
   - The weights', to 4 bits. They are dithered, so each error is uniform and independent whatever the weights are.
   - The inputs', to 8 bits. They are rounded up or down at random, so each error has a mean of zero and is independent
     whatever the inputs are. Rounding to the nearest would take all the inputs beside a large one to zero.
   - The head's own, and float32's, at their worst.
   By Hoeffding's inequality, the first two exceed DEVIATIONS with a probability under exp(-DEVIATIONS^2 / 2), 3e-11,
   for any head and input that were not made from these very random numbers. Their worst case would rule out too
   little to pay for reading the sketch. */

#define DEVIATIONS 7
#define MARGIN (1.01f * DEVIATIONS) /* the hundredth is for the sketch's own arithmetic */
#define HEADER 3 /* a token's step, its length, and the weight that code 0 means */

/* For each input: the tokens' mean and spread, which the codes leave out, and what is added before its weights and
   before it are rounded. Then panels of [HEADER][PANEL] floats, and [inputs / 8][PANEL] words whose bytes hold the
   inputs i and i + 4. */
typedef struct { float *means, *spreads, *weight_dither, *input_dither; ivec *panels; } Sketch;

INLINE Sketch sketch_in(float *memory, long inputs) {
    return (Sketch){memory, memory + inputs, memory + 2 * inputs, memory + 3 * inputs, (ivec *)(memory + 4 * inputs)};
}

INLINE ivec *sketch_panel(Sketch sketch, long inputs, long panel) {
    return sketch.panels + panel * (HEADER + inputs / 8) * PANEL_VECS;
}

long hub_sketch_bytes(const Matrix *m) { return 4 * (4 * m->inputs + panels_in(m) * (HEADER + m->inputs / 8) * PANEL); }

static void sketch_column(Sketch sketch, long inputs, long column, const char *weights, int format) {
    float scaled[inputs];
    vec most = splat(-INFINITY), most_negated = splat(-INFINITY), squares = splat(0);
    for (long i = 0; i < inputs; i += LANES) {
        vec own = (load_dense(format, weights, i) - load(sketch.means + i)) / load(sketch.spreads + i);
        store(scaled + i, own), squares = fmadd(own, own, squares);
        most = larger(most, own), most_negated = larger(most_negated, -own);
    }
    float lowest = -max_lanes(most_negated), step = (max_lanes(most) - lowest) / 15 + 1e-30f;
    float length = sqrtf(sum_lanes(squares));
    uint32_t *to = (uint32_t *)sketch_panel(sketch, inputs, column / PANEL) + column % PANEL;
    memcpy(to, &step, 4), memcpy(to + PANEL, &length, 4), memcpy(to + 2 * PANEL, &lowest, 4);
    for (long i = 0; i < inputs; i += 16) {
        uint32_t codes[16];
        UNROLL for (int k = 0; k < 16; k += LANES) {
            vec steps = fmadd(load(scaled + i + k) - lowest, splat(1 / step), load(sketch.weight_dither + i + k));
            *(ivec *)(codes + k) = nearest(smaller(splat(15), steps));
        }
        UNROLL for (int word = 0; word < 2; word++) {
            uint32_t bits = 0;
            UNROLL for (int k = 0; k < 8; k++) bits |= (codes[8 * word + k] & 15) << (k % 4 * 8 + k / 4 * 4);
            to[(HEADER + i / 8 + word) * PANEL] = bits;
        }
    }
}

typedef struct { const Matrix *m; Sketch sketch; const char *source; int format; } PackSketch;

static void sketch_columns(Worker *worker, const void *context) {
    const PackSketch *call = context;
    const Matrix *m = call->m;
    PHASE(worker, column, panels_in(m) * PANEL) {
        const char *weights = call->source + bytes_of(call->format, least(column, m->outputs - 1), m->inputs);
        sketch_column(call->sketch, m->inputs, column, weights, call->format);
    }
}

/* source: [outputs][inputs] in `format`. Any means and spreads are right, so a sample of the tokens gives them. */
void hub_pack_sketch(const Matrix *m, float *memory, const char *source, int format, int threads) {
    const long inputs = m->inputs, every = ceil_div(m->outputs, 4096), count = ceil_div(m->outputs, every);
    Sketch sketch = sketch_in(memory, inputs);
    for (long i = 0; i < inputs; i += LANES) {
        vec sum = splat(0), squares = splat(0);
        for (long column = 0; column < m->outputs; column += every) {
            vec own = load_dense(format, source, column * inputs + i);
            sum += own, squares = fmadd(own, own, squares);
        }
        vec mean = sum / splat(count), power = squares / splat(count);
        store(sketch.means + i, mean);
        for (int c = 0; c < LANES; c++) sketch.spreads[i + c] = sqrtf(power[c] * 1.001f - mean[c] * mean[c]) + 1e-6f;
    }
    unsigned short seed[3] = {1, 2, 3};
    for (long i = 0; i < inputs; i++) sketch.weight_dither[i] = erand48(seed) - 0.5;
    for (long i = 0; i < inputs; i++) sketch.input_dither[i] = erand48(seed) - 0.5;
    run_team(threads, sketch_columns, &(PackSketch){m, sketch, source, format});
}

/* A row of x in 8 bits, and the terms of its bounds. */
typedef struct { float step, total, at_dither, at_mean, per_step, slack_per_length; } Coarse;

/* The most that the head's own logit can be from the true one, as a share of |x| |weights|. integer.h moves a group
   of weights by 4 / LARGEST_WEIGHT of its length at most, and a group of inputs by a quarter of that. */
INLINE double head_error(long inputs) { return 5.1 / LARGEST_WEIGHT + inputs * 0x1p-23; }

static Coarse coarsen(Sketch sketch, const float *x, long inputs, int8_t *bytes) {
    vec most = splat(0), widest = splat(0);
    for (long i = 0; i < inputs; i += LANES) {
        most = larger(most, magnitude(load(x + i) * load(sketch.spreads + i)));
        widest = larger(widest, load(sketch.spreads + i));
    }
    const float step = max_lanes(most) / 126 + 1e-30f;
    for (long i = 0; i < inputs; i += LANES) {
        ivec own = nearest(fmadd(load(x + i) * load(sketch.spreads + i), splat(1 / step), load(sketch.input_dither + i)));
        for (int c = 0; c < LANES; c++) bytes[i + c] = own[c];
    }
    double total = 0, at_dither = 0, at_mean = 0, byte_squares = 0, x_squares = 0, mean_squares = 0;
    for (long i = 0; i < inputs; i++) {
        double byte = bytes[i], input = x[i], mean = sketch.means[i];
        total += byte, at_dither += byte * sketch.weight_dither[i], at_mean += input * mean;
        byte_squares += byte * byte, x_squares += input * input, mean_squares += mean * mean;
    }
    /* |weights| <= |means| + the widest spread * the token's length */
    const double slack = head_error(inputs) * sqrt(x_squares);
    at_mean += slack * sqrt(mean_squares);
    return (Coarse){step, total, at_dither, at_mean, sqrt(byte_squares / 12), slack * max_lanes(widest)};
}

/* bounds[rows] = the most that a logit of one panel can be. promises[rows] = what its largest is likely to be, in
   terms that only compare with the same row's. */
INLINE void bound_tile(const int rows, const ivec *panel, const Pair *x, const Coarse *terms, long inputs, float *bounds,
                       float *promises) {
    ivec sums[TILE_ROWS][PANEL_VECS] = {0};
    const ivec *words = panel + HEADER * PANEL_VECS;
    for (long first = 0; first < inputs; first += 32) { /* as many as cannot overflow 16 bits */
        ivec totals[TILE_ROWS][PANEL_VECS] = {0};
        ROLLED for (int word = 0; word < 4; word++, words += PANEL_VECS, x += 2) {
            UNROLL for (int line = 0; line < PANEL * 4; line += 64) __builtin_prefetch((char *)words + AHEAD + line);
            UNROLL for (int half = 0; half < 2; half++)
                UNROLL for (int r = 0; r < rows; r++)
                    UNROLL for (int v = 0; v < PANEL_VECS; v++) {
                        ivec codes = words[v] >> 4 * half & 0x0f0f0f0f;
                        totals[r][v] = add_byte_products(totals[r][v], codes, splat_pair(x[r * inputs / 4 + half]));
                    }
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < PANEL_VECS; v++) sums[r][v] = add_byte_totals(sums[r][v], totals[r][v]);
    }
    ROLLED for (int r = 0; r < rows; r++) {
        vec most = splat(-INFINITY), likely = most;
        for (int v = 0; v < PANEL_VECS; v++) {
            vec step = (vec)panel[v], length = (vec)panel[PANEL_VECS + v], lowest = (vec)panel[2 * PANEL_VECS + v];
            vec of_weights = step * terms[r].per_step, of_inputs = length * 0.5f; /* deviations, in the inputs' steps */
            vec deviation = square_root(of_weights * of_weights + of_inputs * of_inputs);
            vec estimate = (as_floats(sums[r][v]) - terms[r].at_dither) * step + lowest * terms[r].total;
            likely = larger(likely, estimate);
            most = larger(most, (estimate + MARGIN * deviation) * terms[r].step + length * terms[r].slack_per_length);
        }
        bounds[r] = max_lanes(most) + terms[r].at_mean, promises[r] = max_lanes(likely);
    }
}

/* What a row's largest logit is sure to reach: the largest in its most promising panel. */
static float sure_logit(const Matrix *m, const float *x, Rounded rounded, long row, const float *promises, long panels) {
    _Alignas(64) float sums[PANEL];
    float promise = -INFINITY, logit = -INFINITY;
    long best = 0;
    for (long panel = 0; panel < panels; panel++)
        if (promises[panel * rounded.rows + row] > promise) best = panel, promise = promises[panel * rounded.rows + row];
    multiply_base(m, best, x, rounded, row, 1, sums);
    for (long c = 0; panels && c < PANEL; c++) logit = fmaxf(logit, sums[c]);
    return logit;
}

/* Neighbouring rows that need the panel share a pass over it. */
static void fill_panel(const Matrix *m, long panel, const float *x, Rounded rounded, const float *bounds,
                       const float *floors, int always, float *y) {
    _Alignas(64) float sums[TASK_ROWS * PANEL];
    for (long row = 0, end; row < rounded.rows; row = end) {
        for (end = row; end < least(rounded.rows, row + TASK_ROWS) && (always || !(bounds[end] < floors[end]));) end++;
        if (end > row) {
            multiply_base(m, panel, x, rounded, row, end - row, sums);
            store_panel(m, panel, sums, end - row, y + row * m->outputs);
        } else {
            for (long c = 0; c < PANEL; c += LANES) store(y + row * m->outputs + panel * PANEL + c, splat(-INFINITY));
            end++;
        }
    }
}

typedef struct {
    const Matrix *m;
    Sketch sketch;
    const float *x;
    const Pair *bytes;
    const Coarse *terms;
    Rounded rounded;
    long whole; /* panels whose every token is eligible */
    float *bounds, *promises, *floors, *y;
} Shortlist;

static void shortlist(Worker *worker, const void *context) {
    const Shortlist s = *(const Shortlist *)context;
    const long inputs = s.m->inputs, panels = panels_in(s.m), rows = s.rounded.rows;
    PHASE(worker, panel, panels)
        for (long row = 0, count; row < rows; row += count) {
#define BOUND(count) \
    case count: \
        bound_tile(count, sketch_panel(s.sketch, inputs, panel), s.bytes + row * inputs / 4, s.terms + row, inputs, \
                   s.bounds + panel * rows + row, s.promises + panel * rows + row); \
        break;
            switch (count = tile_height(rows - row, TILE_ROWS)) { BOUND(1) BOUND(2) BOUND(3) BOUND(4) BOUND(5) BOUND(6) }
        }
    PHASE(worker, row, rows) s.floors[row] = sure_logit(s.m, s.x, s.rounded, row, s.promises, s.whole);
    PHASE(worker, panel, panels)
        fill_panel(s.m, panel, s.x, s.rounded, s.bounds + panel * rows, s.floors, panel >= s.whole, s.y);
}

/* As hub_multiply, but sure to give only each row's largest logit among the first `eligible`.
   Returns 0 when out of memory. */
int hub_shortlist(const Matrix *m, float *sketch_memory, const float *x, long rows, long eligible, float *y,
                  int threads) {
    const long inputs = m->inputs, panels = panels_in(m), whole = least(eligible, m->outputs) / PANEL;
    const Sketch sketch = sketch_in(sketch_memory, inputs);
    float *bounds = malloc(rows * (2 * panels + inputs / 4 + rounded_floats(inputs)) * sizeof(float)), floors[rows];
    if (!bounds) return 0;
    float *promises = bounds + rows * panels;
    Pair *bytes = (Pair *)(promises + rows * panels);
    Rounded rounded = rounded_in(promises + rows * (panels + inputs / 4), rows, inputs);
    Coarse terms[rows];
    for (long row = 0; row < rows; row++) {
        terms[row] = coarsen(sketch, x + row * inputs, inputs, (int8_t *)bytes + row * inputs);
        if (m->integer) round_row(&rounded, row, x + row * inputs, m, 0);
    }
    run_team(threads, shortlist, &(Shortlist){m, sketch, x, bytes, terms, rounded, whole, bounds, promises, floors, y});
    free(bounds);
    return 1;
}
