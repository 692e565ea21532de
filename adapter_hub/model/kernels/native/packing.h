/* Into the layouts of formats.h, and back. */

long hub_lanes(void) { return LANES; }
long hub_panel(void) { return PANEL; }
long hub_bytes(const Matrix *m) { return panel_of(m, panels_in(m)) - m->data; }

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

/* One column's share of a group. */
typedef struct {
    uint16_t steps[2];
    int8_t factors[4];
    uint8_t codes[GROUP];
} Column;

/* The word of a group that holds the column's first. Its others follow at a stride of PANEL. */
INLINE uint32_t *column_at(const Matrix *m, long column, long group) {
    return (uint32_t *)(panel_of(m, column / PANEL) + bytes_of(m->format, group * GROUP, PANEL)) + column % PANEL;
}

/* Writes `bits` bits of each code, from the bit `lowest` up. */
INLINE void put_codes(uint32_t *to, const uint8_t *codes, const int lowest, const int bits) {
    ROLLED for (int word = 0; word < 2 * bits; word++, codes += 32 / bits) {
        uint32_t packed = 0;
        UNROLL for (int pair = 0; pair < 16 / bits; pair++) {
            uint32_t both = (codes[2 * pair] | (uint32_t)codes[2 * pair + 1] << 16) >> lowest;
            packed |= (both & ((1 << bits) - 1) * 0x10001) << pair * bits;
        }
        to[word * PANEL] = packed;
    }
}

/* bitsandbytes' layout. codes: [outputs][inputs / 2], high half first. scales: [outputs][inputs / run_of(format)].
   Here and below, the last panel's spare columns repeat the last column. */
void hub_pack_q4(const Matrix *m, const uint32_t *codes, const float *scales) {
    long groups = m->inputs / GROUP, runs = header_words(m->format);
    for (long column = 0; column < panels_in(m) * PANEL; column++)
        for (long group = 0; group < groups; group++) {
            long from = least(column, m->outputs - 1) * groups + group;
            uint32_t *to = column_at(m, column, group), words[8];
            for (int run = 0; run < runs; run++) memcpy(to + run * PANEL, scales + from * runs + run, 4);
            for (int word = 0; word < 8; word++) {
                uint32_t bits = codes[from * 8 + word], even = bits >> 4 & 0x0f0f0f0f, odd = bits & 0x0f0f0f0f;
                even = (even | even >> 4) & 0x00ff00ff, odd = (odd | odd >> 4) & 0x00ff00ff;
                words[word] = ((even | even >> 8) & 0xffff) | (odd | odd >> 8) << 16;
            }
            for (int word = 0; word < 8; word++) to[(word + runs) * PANEL] = words[word];
        }
}

/* codes: [outputs][inputs]. scales: [outputs][inputs / GROUP]. */
void hub_pack_f8(const Matrix *m, const char *codes, const float *scales) {
    long groups = m->inputs / GROUP;
    for (long panel = 0; panel < panels_in(m); panel++)
        for (long group = 0; group < groups; group++) {
            char *to = (char *)column_at(m, panel * PANEL, group);
            for (long c = 0; c < PANEL; c++) {
                long from = least(panel * PANEL + c, m->outputs - 1) * groups + group;
                memcpy(to + 4 * c, scales + from, 4);
                for (int k = 0; k < GROUP; k++) to[(4 + k) * PANEL + c] = codes[from * GROUP + k];
            }
        }
}

/* source: [outputs][inputs] in `format` */
void hub_pack_i16(const Matrix *m, const char *source, int format) {
    for (long column = 0; column < panels_in(m) * PANEL; column++)
        for (long group = 0; group < m->inputs / GROUP; group++) {
            float values[GROUP];
            int16_t rounded[GROUP];
            long from = least(column, m->outputs - 1) * m->inputs + group * GROUP;
            for (int i = 0; i < GROUP; i += LANES) store(values + i, load_dense(format, source, from + i));
            uint32_t *to = column_at(m, column, group);
            float step = round_group(values, LARGEST_WEIGHT, rounded);
            memcpy(to, &step, 4);
            for (long pair = 0; pair < GROUP / 2; pair++) memcpy(to + (pair + 1) * PANEL, rounded + 2 * pair, 4);
            if (column % LANES < LANES - 1) continue;
            for (long pair = 0; pair < GROUP / 2; pair++) { /* this column completes a vector */
                ivec *words = (ivec *)(to + (pair + 1) * PANEL - (LANES - 1));
                *words = (ivec)pairs_in(*words);
            }
        }
}

/* Two of ggml's blocks of 32: a step, Q5_0's fifth bits, and the codes. */
INLINE void read_small_blocks(int format, const uint8_t *row, long group, Column *out) {
    long size = 2 + 4 * code_bits(format);
    for (int half = 0; half < 2; half++) {
        const uint8_t *block = row + (2 * group + half) * size, *low = block + size - 16;
        uint8_t *codes = out->codes + 32 * half;
        memcpy(out->steps + half, block, 2);
        if (format == Q8_0) memcpy(codes, block + 2, 32);
        else for (int i = 0; i < 16; i++) codes[i] = low[i] & 15, codes[i + 16] = low[i] >> 4;
        for (int i = 0; format == Q5_0 && i < 32; i++) codes[i] |= (block[2 + i / 8] >> i % 8 & 1) << 4;
    }
}

/* A quarter of a block of 256: two steps, 8 factors and 8 floors of 6 bits, and the codes. */
INLINE void read_q4_k(const uint8_t *row, long group, Column *out) {
    const uint8_t *block = row + group / 4 * 144, *sixes = block + 4, *codes = block + 16 + group % 4 * 32;
    memcpy(out->steps, block, 4);
    for (int i = 0; i < 4; i++) {
        int part = group % 4 * 2 + i % 2, is_floor = i / 2, own = sixes[4 * is_floor + part % 4];
        out->factors[i] = part < 4 ? own & 63 : (sixes[4 + part] >> 4 * is_floor & 15) | own >> 6 << 4;
    }
    for (int i = 0; i < 32; i++) out->codes[i] = codes[i] & 15, out->codes[i + 32] = codes[i] >> 4;
}

/* A quarter of a block of 256: the codes' low four bits, their high two, 16 factors and a step. */
INLINE void read_q6_k(const uint8_t *row, long group, Column *out) {
    const uint8_t *block = row + group / 4 * 210, *low = block + group % 4 / 2 * 64;
    const uint8_t *high = block + 128 + group % 4 / 2 * 32;
    memcpy(out->steps, block + 208, 2);
    memcpy(out->factors, block + 192 + group % 4 * 4, 4);
    for (int half = 0, shift = group % 2 * 4; half < 2; half++)
        for (int i = 0; i < 32; i++)
            out->codes[32 * half + i] = (low[32 * half + i] >> shift & 15) | (high[i] >> (shift + 2 * half) & 3) << 4;
}

typedef struct { const Matrix *m; const uint8_t *source; long row_bytes; } PackBlocks;

static void pack_blocks(Worker *worker, const void *context) {
    const PackBlocks *call = context;
    const Matrix *m = call->m;
    int format = m->format;
    PHASE(worker, column, panels_in(m) * PANEL)
        for (long group = 0; group < m->inputs / GROUP; group++) {
            const uint8_t *row = call->source + least(column, m->outputs - 1) * call->row_bytes;
            Column own = {0};
            if (format == Q4_K) read_q4_k(row, group, &own);
            else if (format == Q6_K) read_q6_k(row, group, &own);
            else read_small_blocks(format, row, group, &own);
            uint32_t *to = column_at(m, column, group), *codes = to + header_words(format) * PANEL;
            uint16_t *steps = (uint16_t *)(to - column % PANEL) + column % PANEL;
            steps[0] = own.steps[0], steps[PANEL] = own.steps[1];
            if (header_words(format) == 2) memcpy(to + PANEL, own.factors, 4);
            if (format == Q8_0) put_codes(codes, own.codes, 0, 8);
            else put_codes(codes, own.codes, 0, 4);
            if (format == Q5_0) put_codes(codes + 8 * PANEL, own.codes, 4, 1);
            if (format == Q6_K) put_codes(codes + 8 * PANEL, own.codes, 4, 2);
        }
}

/* source: [outputs][row_bytes], as a GGUF file holds them */
void hub_pack_blocks(const Matrix *m, const uint8_t *source, long row_bytes, int threads) {
    run_team(threads, pack_blocks, &(PackBlocks){m, source, row_bytes});
}

/* out: [panels][inputs][width] */
void hub_unpack(const Matrix *m, float *out) {
    for (long panel = 0; panel < panels_in(m); panel++)
        for (long k = 0; k < m->inputs; k += GROUP)
            decode_group(m, panel_of(m, panel) + bytes_of(m->format, k, m->width), least(GROUP, m->inputs - k),
                         out + (panel * m->inputs + k) * m->width);
}

/* out[count][inputs] = the weights of some outputs: a look-up in an embedding table that is tied to the head */
void hub_look_up(const Matrix *m, const int64_t *outputs, long count, float *out) {
    _Alignas(64) float decoded[GROUP * PANEL];
    for (long row = 0; row < count; row++)
        for (long k = 0; k < m->inputs; k += GROUP) {
            long inputs = least(GROUP, m->inputs - k);
            decode_group(m, panel_of(m, outputs[row] / m->width) + bytes_of(m->format, k, m->width), inputs, decoded);
            for (long i = 0; i < inputs; i++) out[row * m->inputs + k + i] = decoded[i * m->width + outputs[row] % m->width];
        }
}
