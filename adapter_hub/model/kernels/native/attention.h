/* Rotary positions, the paged KV store and causal attention. Part of decoder.c. */

INLINE char *keys_at(const Step *s, const Chunk *tile, long block, long layer, long kv_head) {
    const Model *m = s->model;
    long index = (s->blocks[tile->first_block + block] * m->layer_count + layer) * m->kv_heads + kv_head;
    return m->kv + index * bytes_of(m->kv_format, 2 * BLOCK, m->head_dim);
}

INLINE char *values_at(const Step *s, const Chunk *tile, long block, long layer, long kv_head) {
    return keys_at(s, tile, block, layer, kv_head) + bytes_of(s->model->kv_format, BLOCK, s->model->head_dim);
}

/* A sequence's blocks lie far apart, where no hardware prefetcher looks. */
INLINE void fetch_early(const Model *m, const char *keys_or_values) {
    for (long line = 0; line < bytes_of(m->kv_format, BLOCK, m->head_dim); line += 64)
        __builtin_prefetch(keys_or_values + line);
}

/* rotation[row]: the cosines, then the sines */
static void tabulate_rotation(Worker *worker, const Step *s) {
    long half = s->model->head_dim / 2;
    PHASE(worker, task, s->tile_count)
        for (long token = 0; token < s->tiles[task].count; token++)
            for (long i = 0; i < half; i++) {
                float angle = (s->tiles[task].position + token) * s->model->frequencies[i];
                float *to = s->rotation + (s->tiles[task].row + token) * 2 * half + i;
                to[0] = cosf(angle) * s->model->rope_scale;
                to[half] = sinf(angle) * s->model->rope_scale;
            }
}

static void rotate(const Step *s, long row, float *restrict head, const float *norm) {
    long half = s->model->head_dim / 2;
    const float *restrict cosine = s->rotation + row * 2 * half, *restrict sine = cosine + half;
    if (norm) rms_norm(head, head, norm, 2 * half, s->model->epsilon);
    for (long i = 0; i < half; i++) {
        float a = head[i], b = head[half + i];
        head[i] = a * cosine[i] - b * sine[i];
        head[half + i] = b * cosine[i] + a * sine[i];
    }
}

static void rotate_and_store(Worker *worker, const Step *s, long layer) {
    const Model *m = s->model;
    long size = m->head_dim, group = m->heads / m->kv_heads;
    PHASE(worker, task, s->tile_count * m->kv_heads) {
        const Chunk *tile = &s->tiles[task / m->kv_heads];
        long kv_head = task % m->kv_heads;
        for (long token = 0; token < tile->count; token++) {
            long row = tile->row + token, position = tile->position + token, slot = position % BLOCK;
            for (long head = kv_head * group; head < (kv_head + 1) * group; head++)
                rotate(s, row, s->outputs[Q] + (row * m->heads + head) * size, m->layers[layer].q_norm);
            float *key = s->outputs[K] + (row * m->kv_heads + kv_head) * size;
            const float *value = s->outputs[V] + (row * m->kv_heads + kv_head) * size;
            rotate(s, row, key, m->layers[layer].k_norm);
            char *keys = keys_at(s, tile, position / BLOCK, layer, kv_head);
            char *values = values_at(s, tile, position / BLOCK, layer, kv_head);
            if (m->kv_format == F32) {
                for (long i = 0; i < size; i++) ((float *)keys)[i * BLOCK + slot] = key[i];
                memcpy((float *)values + slot * size, value, size * sizeof(float));
            } else {
                for (long i = 0; i < size; i++) ((uint16_t *)keys)[i * BLOCK + slot] = _cvtss_sh(key[i], 0);
                for (long i = 0; i < size; i += LANES) store_f16((uint16_t *)values + slot * size + i, load(value + i));
            }
        }
    }
}

/* scores[:visible] become unnormalised weights and scores[visible:padded] zero. Returns their sum. */
static float weigh(float *scores, long visible, long padded, float scale) {
    vec most = splat(-INFINITY), total = splat(0);
    for (long i = visible; i < padded; i++) scores[i] = -INFINITY;
    for (long i = 0; i < padded; i += LANES) most = larger(most, load(scores + i));
    most = splat(max_lanes(most));
    for (long i = 0; i < padded; i += LANES) {
        vec weight = exponential((load(scores + i) - most) * splat(scale));
        store(scores + i, weight);
        total += weight;
    }
    return sum_lanes(total);
}

static void attend(Worker *worker, const Step *s, long layer, float *scratch) {
    const Model *m = s->model;
    long size = m->head_dim, group = m->heads / m->kv_heads, stride = s->score_stride;
    long width = size % PANEL ? LANES : PANEL, key_width = BLOCK % PANEL ? LANES : PANEL;
    PHASE(worker, task, s->tile_count * m->kv_heads) {
        const Chunk *tile = &s->tiles[task / m->kv_heads];
        long kv_head = task % m->kv_heads, rows = tile->count * group;
        long length = tile->position + tile->count, blocks = ceil_div(length, BLOCK);
        float *queries = scratch, *mixed = queries + rows * size, *scores = mixed + rows * size, totals[rows];
        for (long token = 0; token < tile->count; token++)
            memcpy(queries + token * group * size,
                   s->outputs[Q] + ((tile->row + token) * m->heads + kv_head * group) * size,
                   group * size * sizeof(float));
        memset(mixed, 0, rows * (size + stride) * sizeof(float));

        for (long block = 0; block < blocks; block++) {
            const char *keys = keys_at(s, tile, block, layer, kv_head);
            fetch_early(m, keys_at(s, tile, least(block + 1, blocks - 1), layer, kv_head));
            for (long c = 0; c < BLOCK; c += key_width)
                multiply_rows((Product){queries, size, keys + bytes_of(m->kv_format, 1, c), BLOCK, size, NULL,
                                        scores + block * BLOCK + c, stride, keys},
                              m->kv_format, key_width, rows);
        }
        for (long r = 0; r < rows; r++)
            totals[r] = weigh(scores + r * stride, tile->position + r / group + 1, blocks * BLOCK, 1 / sqrtf(size));
        for (long block = 0; block < blocks; block++) {
            const char *values = values_at(s, tile, block, layer, kv_head);
            fetch_early(m, values_at(s, tile, least(block + 1, blocks - 1), layer, kv_head));
            /* Slots past the end hold another sequence's leftovers, which even a zero weight must not touch. */
            long filled = least(BLOCK, length - block * BLOCK);
            for (long c = 0; c < size; c += width)
                multiply_rows((Product){scores + block * BLOCK, stride, values + bytes_of(m->kv_format, 1, c), size,
                                        filled, NULL, mixed + c, size, values},
                              m->kv_format, width, rows);
        }
        for (long r = 0; r < rows; r++) {
            float *to = s->attended + ((tile->row + r / group) * m->heads + kv_head * group + r % group) * size;
            for (long i = 0; i < size; i += LANES) store(to + i, load(mixed + r * size + i) / splat(totals[r]));
        }
    }
}
