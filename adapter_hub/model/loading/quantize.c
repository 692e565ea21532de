// NF4 quantization, with the arithmetic of bitsandbytes' own in the same order.

#include <stdint.h>
#include <string.h>

#include "../kernels/native/vector.h"
#include "../kernels/native/team.h"

enum { BLOCK = 64, BOUNDS = 15 };

typedef struct {
    const void *values;
    int is_bfloat16;
    long blocks;
    const float *bounds;
    uint8_t *codes;
    float *scales;
} Quantize;

static void quantize_blocks(Worker *worker, const void *context) {
    const Quantize call = *(const Quantize *)context;
    const void *values = call.values;
    const float *restrict bounds = call.bounds;
    uint8_t *restrict codes = call.codes;
    float *restrict scales = call.scales;
    PHASE(worker, block, call.blocks) {
        union { uint32_t bits[BLOCK]; float numbers[BLOCK]; } own;
        if (call.is_bfloat16)
            for (int i = 0; i < BLOCK; i++) own.bits[i] = (uint32_t)((const uint16_t *)values)[block * BLOCK + i] << 16;
        else
            memcpy(own.bits, (const float *)values + block * BLOCK, sizeof own);

        uint32_t largest = 0;  // as integers, magnitudes keep their order, and a NaN is above them all
        for (int i = 0; i < BLOCK; i++) {
            uint32_t magnitude = own.bits[i] & 0x7fffffff;
            largest = magnitude > largest ? magnitude : largest;
        }
        memcpy(&scales[block], &largest, sizeof largest);
        float inverse = 1.0f / (scales[block] < 1e-38f ? 1e-38f : scales[block]);

        int32_t levels[BLOCK];  // the number of bounds below each value, and the last level for a NaN
        for (int i = 0; i < BLOCK; i++) {
            float scaled = own.numbers[i] * inverse;
            int32_t level = BOUNDS;
            for (int bound = 0; bound < BOUNDS; bound++) level -= scaled <= bounds[bound];
            levels[i] = level;
        }
        for (int i = 0; i < BLOCK / 2; i++) codes[block * BLOCK / 2 + i] = levels[2 * i] << 4 | levels[2 * i + 1];
    }
}

// values: [blocks, BLOCK] in bfloat16 or float32. codes: [blocks, BLOCK / 2]. scales: [blocks].
void hub_quantize(const void *values, int is_bfloat16, long blocks, const float *bounds, uint8_t *codes, float *scales,
                  int threads) {
    run_team(threads, quantize_blocks, &(Quantize){values, is_bfloat16, blocks, bounds, codes, scales});
}
