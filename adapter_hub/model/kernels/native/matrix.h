/* Matmuls in float32. Every path sums over inputs in the same order, so a row's result does not depend on what
   else is in the batch. */

#define TILE_ROWS 6    /* rows whose sums fit in registers */
#define DIRECT_ROWS 4  /* up to here, decoding in registers beats decoding into a buffer */

/* How many of the rows that are left to take next, so that no tile is very short. */
INLINE long tile_height(long rows, long most) { return rows <= most ? rows : rows < 2 * most ? (rows + 1) / 2 : most; }

/* sums[rows][width] += x[rows][inputs] @ w[inputs][width] */
typedef struct {
    const float *x;
    long x_stride;
    const char *w;
    long w_stride, inputs;
    const float *code;
    float *sums;
    long sums_stride;
    const char *ahead; /* fetched a line for each input, while the arithmetic leaves the memory bus idle */
} Matmul;

INLINE void multiply_tile(const int rows, const int format, const Matmul *p) {
    vec sums[TILE_ROWS][PANEL_VECS];
    const float *x = p->x;
    const char *w = p->w, *ahead = p->ahead;
    const long x_stride = p->x_stride, w_step = bytes_of(format, 1, p->w_stride), inputs = p->inputs;
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < PANEL_VECS; v++) sums[r][v] = load(p->sums + r * p->sums_stride + v * LANES);
    if (format == Q4) {
        for (long group = 0; group < inputs / GROUP; group++) {
            const float *scales = (const float *)w;
            __builtin_prefetch(w + AHEAD);
            w += PANEL * 4;
            for (int word = 0; word < 8; word++, w += PANEL * 4, x += 8) {
                UNROLL for (int line = 0; line < PANEL * 4; line += 64) __builtin_prefetch(w + AHEAD + line);
                UNROLL for (int k = 0; k < 8; k++)
                    UNROLL for (int v = 0; v < PANEL_VECS; v++) {
                        vec weight = look_up(p->code, ((const ivec *)w)[v] >> nibble_shift(k)) * load(scales + v * LANES);
                        UNROLL for (int r = 0; r < rows; r++)
                            sums[r][v] = fmadd(splat(x[r * x_stride + k]), weight, sums[r][v]);
                    }
            }
        }
    } else if (format == F8) {
        for (long group = 0; group < inputs / GROUP; group++, w += bytes_of(F8, GROUP, PANEL)) {
            vec steps[PANEL_VECS];
            UNROLL for (int line = 0; line < PANEL * 4; line += 64) __builtin_prefetch(w + AHEAD + line);
            UNROLL for (int v = 0; v < PANEL_VECS; v++) steps[v] = f8_step_of(w, v);
            for (int k = 0; k < GROUP; k++, x++) {
                __builtin_prefetch(f8_codes(w, k, 0) + AHEAD);
                UNROLL for (int v = 0; v < PANEL_VECS; v++) {
                    vec weight = load_f8(f8_codes(w, k, v)) * steps[v];
                    UNROLL for (int r = 0; r < rows; r++) sums[r][v] = fmadd(splat(x[r * x_stride]), weight, sums[r][v]);
                }
            }
        }
    } else {
        for (long k = 0; k < inputs; k++, w += w_step, x++, ahead += 64) {
            vec weights[PANEL_VECS];
            if (format == F32) __builtin_prefetch(ahead, 0, 2);
            else UNROLL for (int line = 0; line < PANEL * 2; line += 64) __builtin_prefetch(w + AHEAD + line);
            UNROLL for (int v = 0; v < PANEL_VECS; v++) weights[v] = load_dense(format, w, v * LANES);
            UNROLL for (int r = 0; r < rows; r++) {
                vec input = splat(x[r * x_stride]);
                UNROLL for (int v = 0; v < PANEL_VECS; v++) sums[r][v] = fmadd(input, weights[v], sums[r][v]);
            }
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < PANEL_VECS; v++) store(p->sums + r * p->sums_stride + v * LANES, sums[r][v]);
}

/* multiply_tile for a dense panel of one vector, as an adapter's A is. A row's one sum would wait for itself at each
   input, so PANEL_VECS inputs go side by side, each into a sum of its own. */
INLINE void multiply_narrow_tile(const int rows, const int format, const Matmul *p) {
    vec sums[TILE_ROWS][PANEL_VECS] = {0};
    const float *x = p->x;
    const long x_stride = p->x_stride, step = bytes_of(format, PANEL_VECS, LANES);
    for (const char *w = p->w, *end = w + bytes_of(format, p->inputs, LANES); w < end; w += step, x += PANEL_VECS) {
        UNROLL for (long line = 0; line < step; line += 64) __builtin_prefetch(w + AHEAD + line);
        UNROLL for (int k = 0; k < PANEL_VECS; k++) {
            vec weight = load_dense(format, w, k * LANES);
            UNROLL for (int r = 0; r < rows; r++) sums[r][k] = fmadd(splat(x[r * x_stride + k]), weight, sums[r][k]);
        }
    }
    UNROLL for (int r = 0; r < rows; r++) {
        vec total = load(p->sums + r * p->sums_stride);
        UNROLL for (int k = 0; k < PANEL_VECS; k++) total += sums[r][k];
        store(p->sums + r * p->sums_stride, total);
    }
}

/* One specialised function for each format, width and row count. */
#define EACH_ROW_COUNT(DO, format, vecs) \
    DO(format, vecs, 1) DO(format, vecs, 2) DO(format, vecs, 3) DO(format, vecs, 4) DO(format, vecs, 5) DO(format, vecs, 6)
#define EACH_TILE(DO) \
    EACH_ROW_COUNT(DO, F32, 1) EACH_ROW_COUNT(DO, F32, PANEL_VECS) EACH_ROW_COUNT(DO, F16, 1) \
    EACH_ROW_COUNT(DO, F16, PANEL_VECS) EACH_ROW_COUNT(DO, BF16, 1) EACH_ROW_COUNT(DO, BF16, PANEL_VECS) \
    DO(Q4, PANEL_VECS, 1) DO(Q4, PANEL_VECS, 2) DO(Q4, PANEL_VECS, 3) DO(Q4, PANEL_VECS, 4) \
    DO(F8, PANEL_VECS, 1) DO(F8, PANEL_VECS, 2) DO(F8, PANEL_VECS, 3) DO(F8, PANEL_VECS, 4)
#define DEFINE_TILE(format, vecs, rows) \
    static void tile_##format##_##vecs##_##rows(const Matmul *p) { \
        vecs == 1 ? multiply_narrow_tile(rows, format, p) : multiply_tile(rows, format, p); \
    }
#define LIST_TILE(format, vecs, rows) [format][vecs > 1][rows] = tile_##format##_##vecs##_##rows,
EACH_TILE(DEFINE_TILE)
static void (*const TILES[FORMATS][2][TILE_ROWS + 1])(const Matmul *) = {EACH_TILE(LIST_TILE)};

static void multiply_rows(Matmul p, int format, long width, long rows) {
    while (rows) {
        long count = tile_height(rows, TILE_ROWS);
        TILES[format][width > LANES][count](&p);
        p.x += count * p.x_stride;
        p.sums += count * p.sums_stride;
        p.ahead += p.inputs * 64;
        rows -= count;
    }
}

INLINE void gather_group(const float *x, const int32_t *places, float *out) {
    for (int i = 0; i < GROUP; i++) out[i] = x[places[i]];
}

/* sums[rows][width] += x[rows][inputs] @ one panel */
static void multiply_panel(const Matrix *m, long panel, const float *x, long x_stride, long rows, float *sums,
                           long sums_stride) {
    const char *w = panel_of(m, panel);
    Matmul p = {x, x_stride, w, m->width, m->inputs, m->code, sums, sums_stride, w + AHEAD};
    if ((rows <= DIRECT_ROWS && (m->format <= Q4 || m->format == F8)) || m->width == LANES) {
        multiply_rows(p, m->format, m->width, rows);
        return;
    }
    _Alignas(64) float decoded[GROUP * PANEL];
    float sorted[m->order ? rows * GROUP : 1];
    for (long k = 0; k < m->inputs; k += GROUP) {
        p.inputs = least(GROUP, m->inputs - k);
        decode_group(m, w, p.inputs, decoded);
        w += bytes_of(m->format, p.inputs, PANEL);
        p.x = x + k, p.w = (const char *)decoded, p.ahead = w;
        if (m->order) {
            for (long r = 0; r < rows; r++) gather_group(x + r * x_stride, m->order + k, sorted + r * GROUP);
            p.x = sorted, p.x_stride = GROUP;
        }
        multiply_rows(p, F32, PANEL, rows);
    }
}
