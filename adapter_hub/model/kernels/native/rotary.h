/* Rotary positions and the paged KV store. Part of decoder.c. */

INLINE char *keys_at(const Step *s, const Chunk *tile, long block, long layer, long kv_head) {
    const Model *m = s->model;
    long index = (s->blocks[tile->first_block + block] * m->layer_count + layer) * m->kv_heads + kv_head;
    return m->kv + index * bytes_of(m->kv_format, 2 * BLOCK, m->head_dim);
}

INLINE char *values_at(const Step *s, const Chunk *tile, long block, long layer, long kv_head) {
    return keys_at(s, tile, block, layer, kv_head) + bytes_of(s->model->kv_format, BLOCK, s->model->head_dim);
}

/* A block's first use makes the system clear its pages. Left to the layers, all threads would meet at one page and
   each clear a copy of it. So they first touch the new blocks side by side, where a key is about to be stored. */
static void touch_new_blocks(Worker *worker, const Step *s) {
    const long layers = s->model->layer_count;
    PHASE(worker, task, s->tile_count * layers) {
        const Chunk *tile = &s->tiles[task / layers];
        for (long block = ceil_div(tile->position, BLOCK); block * BLOCK < tile->position + tile->count; block++)
            *keys_at(s, tile, block, task % layers, 0) = 0;
    }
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
                for (long i = 0; i < size; i++) ((uint16_t *)keys)[i * BLOCK + slot] = to_f16(key[i]);
                for (long i = 0; i < size; i += LANES) store_f16((uint16_t *)values + slot * size + i, load(value + i));
            }
        }
    }
}
