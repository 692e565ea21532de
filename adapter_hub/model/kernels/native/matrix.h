/* Matrices stored as panels of output columns, and products with them.

   A dense panel is [inputs][width]. A 4-bit panel is a run of groups of 64 inputs: [width] scales, then
   [8][width] words that each hold 8 inputs' codes. Every path sums over inputs in the same order, so a row's
   result does not depend on what else is in the batch. */
#include <string.h>

#define PANEL (PANEL_VECS * LANES)
#define GROUP 64       /* inputs that share a 4-bit scale */
#define TILE_ROWS 6    /* rows whose sums fit in registers */
#define DIRECT_ROWS 4  /* up to here, decoding in registers beats decoding into a buffer */
#define AHEAD 2048     /* bytes; the hardware prefetcher stops at each page's end */

enum { F32, F16, BF16, Q4, I16 /* see integer.h */ };

typedef struct {
    char *data;
    const float *code; /* the 16 values of a 4-bit code */
    int32_t format, inputs, outputs;
    int32_t width; /* PANEL, or LANES for a matrix with few outputs */
    int32_t integer; /* multiplied by integer.h */
} Matrix;

INLINE long bytes_of(int format, long inputs, long width) {
    if (format == Q4 || format == I16) return inputs / GROUP * width * (4 + (format == Q4 ? GROUP / 2 : GROUP * 2));
    return inputs * width * (format == F32 ? 4 : 2);
}

INLINE char *panel_of(const Matrix *m, long panel) {
    return m->data + panel * bytes_of(m->format, m->inputs, m->width);
}

INLINE long panels_in(const Matrix *m) { return ceil_div(m->outputs, m->width); }

INLINE vec load_dense(int format, const char *w, long index) {
    if (format == F32) return load((const float *)w + index);
    return format == F16 ? load_f16(w + 2 * index) : load_bf16(w + 2 * index);
}

/* sums[rows][vecs * LANES] += x[rows][inputs] @ w[inputs][vecs * LANES] */
typedef struct {
    const float *x;
    long x_stride;
    const char *w;
    long w_stride, inputs;
    const float *code;
    float *sums;
    long sums_stride;
    const char *ahead; /* fetched a line for each input, while the arithmetic leaves the memory bus idle */
} Product;

INLINE void multiply_tile(const int rows, const int vecs, const int format, const Product *p) {
    vec sums[TILE_ROWS][PANEL_VECS];
    const float *x = p->x;
    const char *w = p->w, *ahead = p->ahead;
    const long x_stride = p->x_stride, w_step = bytes_of(format, 1, p->w_stride), inputs = p->inputs;
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vecs; v++) sums[r][v] = load(p->sums + r * p->sums_stride + v * LANES);
    if (format == Q4) {
        for (long group = 0; group < inputs / GROUP; group++) {
            const float *scales = (const float *)w;
            __builtin_prefetch(w + AHEAD);
            w += PANEL * 4;
            for (int word = 0; word < 8; word++, w += PANEL * 4, x += 8) {
                UNROLL for (int line = 0; line < PANEL * 4; line += 64) __builtin_prefetch(w + AHEAD + line);
                UNROLL for (int k = 0; k < 8; k++)
                    UNROLL for (int v = 0; v < vecs; v++) {
                        vec weight = look_up(p->code, ((const ivec *)w)[v] >> (4 * k)) * load(scales + v * LANES);
                        UNROLL for (int r = 0; r < rows; r++)
                            sums[r][v] = fmadd(splat(x[r * x_stride + k]), weight, sums[r][v]);
                    }
            }
        }
    } else {
        for (long k = 0; k < inputs; k++, w += w_step, x++, ahead += 64) {
            vec weights[PANEL_VECS];
            if (format == F32) __builtin_prefetch(ahead, 0, 2);
            else UNROLL for (int line = 0; line < vecs * LANES * 2; line += 64) __builtin_prefetch(w + AHEAD + line);
            UNROLL for (int v = 0; v < vecs; v++) weights[v] = load_dense(format, w, v * LANES);
            UNROLL for (int r = 0; r < rows; r++) {
                vec input = splat(x[r * x_stride]);
                UNROLL for (int v = 0; v < vecs; v++) sums[r][v] = fmadd(input, weights[v], sums[r][v]);
            }
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vecs; v++) store(p->sums + r * p->sums_stride + v * LANES, sums[r][v]);
}

/* One specialised function for each format, width and row count. */
#define EACH_ROW_COUNT(DO, format, vecs) \
    DO(format, vecs, 1) DO(format, vecs, 2) DO(format, vecs, 3) DO(format, vecs, 4) DO(format, vecs, 5) DO(format, vecs, 6)
#define EACH_TILE(DO) \
    EACH_ROW_COUNT(DO, F32, 1) EACH_ROW_COUNT(DO, F32, PANEL_VECS) EACH_ROW_COUNT(DO, F16, 1) \
    EACH_ROW_COUNT(DO, F16, PANEL_VECS) EACH_ROW_COUNT(DO, BF16, 1) EACH_ROW_COUNT(DO, BF16, PANEL_VECS) \
    DO(Q4, PANEL_VECS, 1) DO(Q4, PANEL_VECS, 2) DO(Q4, PANEL_VECS, 3) DO(Q4, PANEL_VECS, 4)
#define DEFINE_TILE(format, vecs, rows) \
    static void tile_##format##_##vecs##_##rows(const Product *p) { multiply_tile(rows, vecs, format, p); }
#define LIST_TILE(format, vecs, rows) [format][vecs > 1][rows] = tile_##format##_##vecs##_##rows,
EACH_TILE(DEFINE_TILE)
static void (*const TILES[4][2][TILE_ROWS + 1])(const Product *) = {EACH_TILE(LIST_TILE)};

static void multiply_rows(Product p, int format, long width, long rows) {
    while (rows) {
        long count = rows <= TILE_ROWS ? rows : rows < 2 * TILE_ROWS ? (rows + 1) / 2 : TILE_ROWS;
        TILES[format][width > LANES][count](&p);
        p.x += count * p.x_stride;
        p.sums += count * p.sums_stride;
        p.ahead += p.inputs * 64;
        rows -= count;
    }
}

/* Up to GROUP inputs of a panel, as float32. */
static void decode_group(const Matrix *m, const char *w, long inputs, float *out) {
    if (m->format != Q4) {
        for (long i = 0; i < inputs * m->width; i += LANES) store(out + i, load_dense(m->format, w, i));
        return;
    }
    float code[16];
    memcpy(code, m->code, sizeof code); /* a local copy can stay in registers across the stores */
    for (int word = 0; word < 8; word++)
        UNROLL for (int v = 0; v < PANEL_VECS; v++) {
            vec scale = load((const float *)w + v * LANES);
            ivec bits = ((const ivec *)w)[(word + 1) * PANEL_VECS + v];
            UNROLL for (int k = 0; k < 8; k++)
                store(out + (word * 8 + k) * PANEL + v * LANES, look_up(code, bits >> (4 * k)) * scale);
        }
}

/* sums[rows][width] += x[rows][inputs] @ one panel */
static void multiply_panel(const Matrix *m, long panel, const float *x, long x_stride, long rows, float *sums,
                           long sums_stride) {
    const char *w = panel_of(m, panel);
    Product p = {x, x_stride, w, m->width, m->inputs, m->code, sums, sums_stride, w + AHEAD};
    if (rows <= DIRECT_ROWS || m->width == LANES) {
        multiply_rows(p, m->format, m->width, rows);
        return;
    }
    _Alignas(64) float decoded[GROUP * PANEL];
    for (long k = 0; k < m->inputs; k += GROUP) {
        p.inputs = least(GROUP, m->inputs - k);
        decode_group(m, w, p.inputs, decoded);
        w += bytes_of(m->format, p.inputs, PANEL);
        p.x = x + k, p.w = (const char *)decoded, p.ahead = w;
        multiply_rows(p, F32, PANEL, rows);
    }
}

long hub_lanes(void) { return LANES; }
long hub_panel(void) { return PANEL; }

/* source: [outputs][inputs] in `format`. Returns 0 if a value does not survive the change of format. */
int hub_pack_dense(const Matrix *m, const char *source, int format) {
    _Alignas(64) vec block[LANES], turned[LANES];
    float tail[LANES];
    ivec lost = {0};
    long size = bytes_of(format, 1, 1), step = bytes_of(m->format, 1, m->width);
    for (long column = 0; column < panels_in(m) * m->width; column += LANES) {
        char *first = panel_of(m, column / m->width) + bytes_of(m->format, 1, column % m->width);
        for (long k = 0; k < m->inputs; k += LANES) {
            long count = least(LANES, m->inputs - k);
            for (long c = 0; c < LANES; c++) {
                const char *from = source + ((column + c) * m->inputs + k) * size;
                if (column + c >= m->outputs) block[c] = splat(0);
                else if (count == LANES) block[c] = load_dense(format, from, 0);
                else {
                    store(tail, splat(0));
                    memcpy(tail, from, count * size);
                    block[c] = load_dense(format, (const char *)tail, 0);
                }
            }
            transpose(block, turned);
            for (long i = 0; i < count; i++) {
                vec value = turned[i];
                char *to = first + (k + i) * step;
                if (m->format == F32) store((float *)to, value);
                else if (m->format == F16) {
                    lost |= (value > splat(65504)) | (value < splat(-65504));
                    store_f16(to, value);
                } else {
                    lost |= (ivec)value & 0xffff;
                    for (int c = 0; c < LANES; c++) ((uint16_t *)to)[c] = ((ivec)value)[c] >> 16;
                }
            }
        }
    }
    for (int c = 0; c < LANES; c++)
        if (lost[c]) return 0;
    return 1;
}

/* bitsandbytes' layout. codes: [outputs][inputs / 2], high half first. scales: [outputs][inputs / GROUP]. */
void hub_pack_q4(const Matrix *m, const uint32_t *codes, const float *scales) {
    long groups = m->inputs / GROUP;
    for (long column = 0; column < panels_in(m) * PANEL; column++)
        for (long group = 0; group < groups; group++) {
            uint32_t *to = (uint32_t *)panel_of(m, column / PANEL) + group * 9 * PANEL + column % PANEL;
            int real = column < m->outputs;
            *(float *)to = real ? scales[column * groups + group] : 0;
            for (int word = 0; word < 8; word++) {
                uint32_t bits = real ? codes[(column * groups + group) * 8 + word] : 0;
                to[(word + 1) * PANEL] = (bits >> 4 & 0x0f0f0f0f) | (bits << 4 & 0xf0f0f0f0);
            }
        }
}

/* out: [panels][inputs][width] */
void hub_unpack(const Matrix *m, float *out) {
    for (long panel = 0; panel < panels_in(m); panel++)
        for (long k = 0; k < m->inputs; k += GROUP)
            decode_group(m, panel_of(m, panel) + bytes_of(m->format, k, m->width), least(GROUP, m->inputs - k),
                         out + (panel * m->inputs + k) * m->width);
}
