/* vector.h's operations that are written alike for AVX2 and AVX-512, with and without VNNI. */
#include <immintrin.h>

INLINE void pause_briefly(void) { _mm_pause(); }
INLINE uint16_t to_f16(float x) { return _cvtss_sh(x, 0); }

/* A pair lies in its own lane. */
INLINE hvec pairs_in(ivec words) { return (hvec)words; }
INLINE ivec half_of(ivec pairs, const int odd) { return pairs << (odd ? 0 : 16) >> 16; }

/* total += multiply(a, b), in assembly: given intrinsics, GCC regroups these sums and runs out of registers. */
#ifndef ACCUMULATE
#define ACCUMULATE(multiply, add, total, a, b) \
    do { \
        ivec product; \
        __asm__ volatile(#multiply " %3, %2, %1; " #add " %1, %0, %0" : "+v"(total), "=v"(product) : "v"(a), "v"(b)); \
    } while (0)
#define ADD_PAIRS(sum, a, b) __asm__ volatile("vpaddw %2, %1, %0" : "=v"(sum) : "v"(a), "v"(b))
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

INLINE ivec add_halves(ivec total, ivec words) { return add_pair_products(total, words, (ivec){0} + 0x10001, 0); }

/* These totals are of 16 bits, two in a lane. */
INLINE ivec add_byte_products(ivec total, ivec codes, ivec bytes) {
    ACCUMULATE(vpmaddubsw, vpaddw, total, codes, bytes);
    return total;
}
INLINE ivec add_byte_totals(ivec sums, ivec totals) { return add_halves(sums, totals); }
