/* Matrices stored as panels of output columns, and how each format's weights are read.

   A dense panel is [inputs][width]. Any other is a run of groups of 64 inputs, and a group is [words][PANEL]
   words of 32 bits: a header, then the codes. Codes unpack as pairs of neighbouring inputs, the even one from a
   word's low half and the odd one from its high half. A weight is its step times an integer, less its floor.

   | Format     | Header                                        | Codes                      | Integer             |
   | Q4         | a float32 step                                | 4 bits                     | a level of `code`   |
   | I16        | a float32 step                                | 16 bits                    | code                |
   | U4         | a float32 step, with a zero point as its      | 4 bits                     | code - zero point   |
   |            | lowest four bits                              |                            |                     |
   | U4_32      | two of those, one for 32 inputs               | 4 bits                     | code - zero point   |
   | Q4_0, Q5_0 | [2][PANEL] float16 steps, one for 32 inputs   | 4 bits, then the fifth     | code - 8, code - 16 |
   | Q8_0       | the same                                      | 8 bits                     | code                |
   | Q4_K       | [2][PANEL] float16 steps of weights and of    | 4 bits                     | code * factor       |
   |            | floors; a word of 2 factors and 2 floors      |                            |                     |
   | Q6_K       | the same, with no floors and 4 factors        | 4 bits, then the other two | (code - 32) * factor|

   The last five are ggml's, and hold a GGUF file's own numbers.

   F8 has no integers. Its group is a float32 step, and then [GROUP][PANEL] bytes of E4M3.

   A matrix with an `order` (GPTQ's act-order) holds its inputs sorted so that those of one step are together. */
#include <string.h>

#define PANEL (PANEL_VECS * LANES)
#define GROUP 64
#define LARGEST_WEIGHT 8191 /* of any format's integers */

enum { F32, F16, BF16, Q4, I16, Q4_0, Q5_0, Q8_0, Q4_K, Q6_K, U4, U4_32, F8, FORMATS };
#define EACH_GROUPED(DO) DO(Q4) DO(I16) DO(Q4_0) DO(Q5_0) DO(Q8_0) DO(Q4_K) DO(Q6_K) DO(U4) DO(U4_32)

typedef struct {
    char *data;
    const float *code; /* the 16 values of a Q4 code */
    int32_t format, inputs, outputs;
    int32_t width; /* PANEL, or LANES for a dense matrix with few outputs */
    int32_t integer; /* multiplied by integer.h */
    const int32_t *order; /* for each stored input, its place in x; NULL if that is its own place */
} Matrix;

INLINE int header_words(int format) { return format == Q4_K || format == Q6_K || format == U4_32 ? 2 : 1; }
INLINE int code_bits(int format) {
    return format == I16 ? 16 : format == Q8_0 || format == F8 ? 8 : format == Q6_K ? 6 : 4 + (format == Q5_0);
}
/* How many inputs share a step. */
INLINE int run_of(int format) {
    return format == Q4_0 || format == Q5_0 || format == Q8_0 || format == U4_32 ? GROUP / 2 : GROUP;
}
INLINE int has_zero_points(int format) { return format == U4 || format == U4_32; }

INLINE long bytes_of(int format, long inputs, long width) {
    if (format > BF16) return inputs / GROUP * width * (4 * header_words(format) + GROUP / 8 * code_bits(format));
    return inputs * width * (format == F32 ? 4 : 2);
}

INLINE char *panel_of(const Matrix *m, long panel) {
    return m->data + panel * bytes_of(m->format, m->inputs, m->width);
}

INLINE long panels_in(const Matrix *m) { return ceil_div(m->outputs, m->width); }

#define AHEAD 4096 /* bytes that weights are fetched ahead; the hardware prefetcher stops at each page's end */

/* A burst of a whole group would fill the core's queue of misses, and stall the arithmetic behind it.
   A base's panels make a far longer stream than an adapter's, so they are fetched from twice as far. */
INLINE void fetch_eighth(const int format, const char *group, int eighth) {
    const long size = bytes_of(format, GROUP, PANEL) / 8;
    UNROLL for (long line = 0; line < size; line += 64) __builtin_prefetch(group + 2 * AHEAD + eighth * size + line);
}

INLINE vec load_dense(int format, const char *w, long index) {
    if (format == F32) return load((const float *)w + index);
    return format == F16 ? load_f16(w + 2 * index) : load_bf16(w + 2 * index);
}

INLINE ivec word_of(const char *group, int word, int v) { return ((const ivec *)group)[word * PANEL_VECS + v]; }

INLINE vec step_of(const int format, const char *group, int run, int v) {
    if (format == Q4) return (vec)word_of(group, 0, v) * splat(1.0f / LARGEST_WEIGHT);
    if (has_zero_points(format)) return (vec)(word_of(group, run, v) & ~15);
    return format == I16 ? (vec)word_of(group, 0, v) : load_dense(F16, group, run * PANEL + v * LANES);
}

INLINE ivec header_byte(const char *group, int byte, int v) { return word_of(group, 1, v) << (24 - 8 * byte) >> 24; }

/* Q4_K's, for the first or the second 32 inputs. */
INLINE vec floor_of(const char *group, int half, int v) {
    return step_of(Q4_K, group, 1, v) * as_floats(header_byte(group, 2 + half, v));
}

INLINE hvec factor_of(const char *group, int byte, int v) {
    ivec factor = header_byte(group, byte, v);
    return pairs_in((factor & 0xffff) | factor << 16);
}

INLINE hvec zero_point_of(const char *group, int run, int v) {
    ivec zero = word_of(group, run, v) & 15;
    return pairs_in(zero | zero << 16);
}

/* pairs[4] = the integers of a group's inputs from 8 * eighth on, for one vector of columns */
INLINE void unpack_pairs(const int format, const Levels *levels, const char *group, int eighth, int v, ivec *pairs) {
    const char *codes = group + header_words(format) * PANEL * 4;
    if (format == Q4) return look_up_pairs(levels, word_of(codes, eighth, v), pairs);
    UNROLL for (int k = 0; k < 4; k++) {
        hvec low = pairs_in(word_of(codes, eighth, v)) >> 4 * k & 15, own;
        if (format == I16) own = (hvec)word_of(codes, 4 * eighth + k, v); /* packed as pairs */
        else if (format == Q8_0) own = pairs_in(word_of(codes, 2 * eighth + k / 2, v)) << (k % 2 ? 0 : 8) >> 8;
        else if (format == Q4_0) own = low - 8;
        else if (has_zero_points(format)) own = low - zero_point_of(group, run_of(format) < GROUP ? eighth / 4 : 0, v);
        else if (format == Q4_K) own = low * factor_of(group, eighth / 4, v);
        else if (format == Q5_0) {
            hvec high = pairs_in(word_of(codes, 8 + eighth / 4, v) >> eighth % 4 * 4);
            own = (low | (high << (4 - k) & 16)) - 16;
        } else {
            hvec high = pairs_in(word_of(codes, 8 + eighth / 2, v) >> eighth % 2 * 8);
            own = ((low | (high << 4 >> 2 * k & 48)) - 32) * factor_of(group, eighth / 2, v);
        }
        pairs[k] = (ivec)own;
    }
}

/* As unpack_pairs, for a format with zero points, but without taking them off. */
INLINE void unpack_codes(const int format, const char *group, int eighth, int v, ivec *pairs) {
    hvec codes = pairs_in(word_of(group, header_words(format) + eighth, v));
    UNROLL for (int k = 0; k < 4; k++) pairs[k] = (ivec)(codes >> 4 * k & 15);
}

/* Where the k-th of 8 inputs lies in a word of 4-bit codes. */
INLINE int nibble_shift(int k) { return k / 2 * 4 + k % 2 * 16; }

INLINE void decode_grouped(const int format, const Matrix *m, const char *group, float *out) {
    float code[16];
    if (format == Q4) memcpy(code, m->code, sizeof code); /* a local copy can stay in registers across the stores */
    ROLLED for (int eighth = 0; eighth < 8; eighth++)
        ROLLED for (int v = 0; v < PANEL_VECS; v++) {
            float *to = out + eighth * 8 * PANEL + v * LANES;
            if (format == Q4) {
                vec scale = (vec)word_of(group, 0, v);
                ivec bits = word_of(group, 1 + eighth, v);
                UNROLL for (int k = 0; k < 8; k++) store(to + k * PANEL, look_up(code, bits >> nibble_shift(k)) * scale);
                continue;
            }
            ivec pairs[4];
            unpack_pairs(format, NULL, group, eighth, v, pairs);
            vec step = step_of(format, group, eighth * 8 / run_of(format), v);
            vec floor = format == Q4_K ? floor_of(group, eighth / 4, v) : splat(0);
            UNROLL for (int k = 0; k < 8; k++)
                store(to + k * PANEL, as_floats(half_of(pairs[k / 2], k % 2)) * step - floor);
        }
}

INLINE vec f8_step_of(const char *group, int v) { return (vec)word_of(group, 0, v) * splat(F8_FACTOR); }
INLINE const char *f8_codes(const char *group, int input, int v) { return group + (4 + input) * PANEL + v * LANES; }

INLINE void decode_f8(const char *group, float *out) {
    vec steps[PANEL_VECS];
    UNROLL for (int v = 0; v < PANEL_VECS; v++) steps[v] = f8_step_of(group, v);
    for (int k = 0; k < GROUP; k++)
        UNROLL for (int v = 0; v < PANEL_VECS; v++)
            store(out + k * PANEL + v * LANES, load_f8(f8_codes(group, k, v)) * steps[v]);
}

/* out[inputs][width] = up to GROUP inputs of a panel, exactly */
static void decode_group(const Matrix *m, const char *w, long inputs, float *out) {
#define DECODE(format) case format: return decode_grouped(format, m, w, out);
    switch (m->format) { EACH_GROUPED(DECODE) }
    if (m->format == F8) return decode_f8(w, out);
    for (long i = 0; i < inputs * m->width; i += LANES) store(out + i, load_dense(m->format, w, i));
}
