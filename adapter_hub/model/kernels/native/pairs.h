/* Vectors whose lanes each hold two 16-bit integers: what differs between AVX-512, AVX2 and their VNNI. */

typedef int16_t hvec __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef int32_t Pair __attribute__((may_alias));

#ifdef __AVX512F__
typedef struct { ivec twice; } Levels; /* twice over, so that a look-up may ignore an index's fifth bit */

INLINE ivec splat_pair(Pair pair) { return (ivec)_mm512_set1_epi32(pair); }
INLINE ivec nearest(vec v) { return (ivec)_mm512_cvtps_epi32(v); }
INLINE ivec narrowed(ivec first, ivec second) {
    __m512i low = _mm512_castsi256_si512(_mm512_cvtsepi32_epi16((__m512i)first));
    return (ivec)_mm512_inserti64x4(low, _mm512_cvtsepi32_epi16((__m512i)second), 1);
}
INLINE Levels levels_of(const float *code, vec factor) {
    ivec levels = nearest(load(code) * factor);
    return (Levels){narrowed(levels, levels)};
}
/* pairs[k] = levels[the k-th four bits of each 16] */
INLINE void look_up_pairs(const Levels *levels, ivec bits, ivec *pairs) {
    UNROLL for (int k = 0; k < 4; k++)
        pairs[k] = (ivec)_mm512_permutexvar_epi16((__m512i)((hvec)bits >> 4 * k), (__m512i)levels->twice);
}
#else
typedef struct { __m256i low, high; } Levels; /* each level's two bytes */

INLINE ivec splat_pair(Pair pair) { return (ivec)_mm256_set1_epi32(pair); }
INLINE ivec nearest(vec v) { return (ivec)_mm256_cvtps_epi32(v); }
INLINE ivec narrowed(ivec first, ivec second) {
    return (ivec)_mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)first, (__m256i)second), 0xd8);
}
INLINE __m256i even_bytes_first(ivec v) {
    __m128i order = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    return _mm256_shuffle_epi8((__m256i)v, _mm256_broadcastsi128_si256(order));
}
INLINE Levels levels_of(const float *code, vec factor) {
    __m256i bytes = even_bytes_first(narrowed(nearest(load(code) * factor), nearest(load(code + LANES) * factor)));
    return (Levels){_mm256_permute4x64_epi64(bytes, 0x88), _mm256_permute4x64_epi64(bytes, 0xdd)};
}
INLINE void look_up_pairs(const Levels *levels, ivec bits, ivec *pairs) {
    bits = (ivec)even_bytes_first(bits);
    UNROLL for (int k = 0; k < 2; k++) {
        __m256i codes = (__m256i)(bits >> 4 * k & 0x0f0f0f0f);
        __m256i lows = _mm256_shuffle_epi8(levels->low, codes), highs = _mm256_shuffle_epi8(levels->high, codes);
        pairs[k] = (ivec)_mm256_unpacklo_epi8(lows, highs), pairs[k + 2] = (ivec)_mm256_unpackhi_epi8(lows, highs);
    }
}
#endif

/* total += multiply(a, b), in assembly: given intrinsics, GCC regroups these sums and runs out of registers. */
#ifndef ACCUMULATE
#define ACCUMULATE(multiply, add, total, a, b) \
    do { \
        ivec product; \
        __asm__ volatile(#multiply " %3, %2, %1; " #add " %1, %0, %0" : "+v"(total), "=v"(product) : "v"(a), "v"(b)); \
    } while (0)
#ifdef __AVX512F__
#define ACCUMULATE_VNNI(fused, total, a, b) __asm__ volatile(#fused " %2, %1, %0" : "+v"(total) : "v"(a), "v"(b))
#else
#define ACCUMULATE_VNNI(fused, total, a, b) __asm__ volatile("%{vex%} " #fused " %2, %1, %0" : "+x"(total) : "x"(a), "x"(b))
#endif
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define HAS_VNNI
#endif

/* VNNI multiplies and adds in one instruction, but then each sum waits five cycles for the one before it.
   That pays only with enough `totals` under way. The result is the same. */
INLINE ivec add_pair_products(ivec total, ivec a, ivec b, const int totals) {
#ifdef HAS_VNNI
    if (totals >= 8) ACCUMULATE_VNNI(vpdpwssd, total, a, b);
    else
#endif
        ACCUMULATE(vpmaddwd, vpaddd, total, a, b);
    return total;
}

/* For each 16 bits, total += two of the unsigned bytes of `codes` times two of the signed `bytes` */
INLINE ivec add_byte_products(ivec total, ivec codes, ivec bytes) {
    ACCUMULATE(vpmaddubsw, vpaddw, total, codes, bytes);
    return total;
}

INLINE vec as_floats(ivec v) { return __builtin_convertvector(v, vec); }
