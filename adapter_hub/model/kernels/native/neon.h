/* vector.h's operations in NEON, for 64-bit ARM. */
#include <arm_neon.h>

/* `yield` takes no time on most cores, and this takes about as long as x86's pause. */
INLINE void pause_briefly(void) { __asm__ volatile("isb"); }

INLINE vec splat(float x) { return vdupq_n_f32(x); }
INLINE vec fmadd(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec larger(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE vec smaller(vec a, vec b) { return vminq_f32(a, b); }
INLINE vec square_root(vec v) { return vsqrtq_f32(v); }
INLINE vec load_f16(const void *p) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p))); }
INLINE vec load_bf16(const void *p) { return (vec)vshll_n_u16(vreinterpret_u16_u8(vld1_u8(p)), 16); }
INLINE vec load_f8(const void *p) {
    int32_t four;
    __builtin_memcpy(&four, p, 4);
    int16x4_t halves = vget_low_s16(vshll_n_s8(vreinterpret_s8_s32(vdup_n_s32(four)), 7));
    return vcvt_f32_f16(vreinterpret_f16_s16(vbic_s16(halves, vdup_n_s16(0x4000))));
}
INLINE void store_f16(void *p, vec v) { vst1_u8(p, vreinterpret_u8_f16(vcvt_f16_f32(v))); }
INLINE uint16_t to_f16(float x) { return vget_lane_u16(vreinterpret_u16_f16(vcvt_f16_f32(splat(x))), 0); }
INLINE void transpose(const vec *rows, vec *columns) {
    float32x4x4_t turned = vld4q_f32((const float *)rows);
    UNROLL for (int i = 0; i < LANES; i++) columns[i] = turned.val[i];
}
INLINE float sum_lanes(vec v) { return vaddvq_f32(v); }
INLINE float max_lanes(vec v) { return vmaxvq_f32(v); }
INLINE vec look_up(const float *code, ivec bits) {
    uint8x16x4_t table = {{(uint8x16_t)load(code), (uint8x16_t)load(code + 4), (uint8x16_t)load(code + 8),
                           (uint8x16_t)load(code + 12)}};
    return (vec)vqtbl4q_u8(table, (uint8x16_t)((bits & 15) * 0x04040404 + 0x03020100));
}

/* NEON has no dot product of pairs, but it widens and accumulates half a register at a time. So the pairs' even
   numbers lie in a register's low half, and the odd ones in its high half. */
INLINE hvec pairs_in(ivec words) {
    return (hvec)vqtbl1q_u8((uint8x16_t)words, (uint8x16_t){0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15});
}
INLINE ivec half_of(ivec pairs, const int odd) {
    return odd ? vmovl_high_s16((int16x8_t)pairs) : vmovl_s16(vget_low_s16((int16x8_t)pairs));
}

typedef struct { uint8x16_t low, high; } Levels; /* each level's two bytes */

INLINE ivec splat_pair(Pair pair) { return vdupq_n_s32(pair); }
INLINE ivec nearest(vec v) { return vcvtnq_s32_f32(v); }
INLINE ivec narrowed(ivec first, ivec second) { return (ivec)vqmovn_high_s32(vqmovn_s32(first), second); }
INLINE Levels levels_of(const float *code, vec factor) {
    uint8x16_t first = (uint8x16_t)narrowed(nearest(load(code) * factor), nearest(load(code + 4) * factor));
    uint8x16_t second = (uint8x16_t)narrowed(nearest(load(code + 8) * factor), nearest(load(code + 12) * factor));
    return (Levels){vuzp1q_u8(first, second), vuzp2q_u8(first, second)};
}
INLINE void look_up_pairs(const Levels *levels, ivec bits, ivec *pairs) {
    /* In the order of pairs_in: each half's low byte, and then each one's high byte. */
    uint8x16_t bytes = vqtbl1q_u8((uint8x16_t)bits, (uint8x16_t){0, 4, 8, 12, 2, 6, 10, 14, 1, 5, 9, 13, 3, 7, 11, 15});
    UNROLL for (int k = 0; k < 2; k++) {
        uint8x16_t codes = k ? bytes >> 4 : bytes & 15;
        uint8x16_t lows = vqtbl1q_u8(levels->low, codes), highs = vqtbl1q_u8(levels->high, codes);
        pairs[k] = (ivec)vzip1q_u8(lows, highs), pairs[k + 2] = (ivec)vzip2q_u8(lows, highs);
    }
}

/* In assembly, which compiles to fewer instructions than the intrinsics do. */
#define MULTIPLY_HALVES "smlal %0.4s, %2.4h, %1.h[0]\n\tsmlal2 %0.4s, %2.8h, %1.h[1]"
INLINE ivec add_pair_products(ivec total, ivec a, ivec b, const int totals) {
#ifdef __clang__ /* which would load the weights again after each volatile statement */
    __asm__(MULTIPLY_HALVES : "+&w"(total) : "x"(a), "w"(b));
#else /* volatile keeps GCC from reordering these and running out of registers; one lane spares it the splat */
    __asm__ volatile(MULTIPLY_HALVES : "+&w"(total) : "x"(((vec)a)[0]), "w"(b));
#endif
    return total;
}
INLINE ivec add_halves(ivec total, ivec words) { return vpadalq_s16(total, (int16x8_t)words); }

/* These totals are of 32 bits. */
INLINE ivec add_byte_products(ivec total, ivec codes, ivec bytes) {
    int8x16_t a = (int8x16_t)codes, b = (int8x16_t)bytes;
#ifdef __ARM_FEATURE_DOTPROD
    return vdotq_s32(total, a, b);
#else
    return vpadalq_s16(total, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#endif
}
INLINE ivec add_byte_totals(ivec sums, ivec totals) { return sums + totals; }
