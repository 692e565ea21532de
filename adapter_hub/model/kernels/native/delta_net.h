/* Gated DeltaNet between its input and output projections, with states updated where they lie. Part of layer_kinds.c.

   For each token and value head:  S = decay * S;  S += k (beta * (v - k S));  out = norm(q S) * silu(z) */

#define CHANNELS 256 /* in one task of the convolution */

typedef struct {
    const float *taps;                /* [width][channels] */
    const float *rate, *shift, *gain; /* decay = exp(rate * softplus(a + shift)), for each head; the norm's */
    int64_t width, key_heads, heads, key_dim, dim;
    float epsilon;
} DeltaNet;

/* In place on x[count][channels]. past: [width][channels], whose first width - 1 rows are the last inputs. */
static void convolve(const DeltaNet *d, float *x, long count, long channels, float *past, long from, long to) {
    for (long token = 0; token < count; token++, x += channels)
        for (long c = from; c < to; c += LANES) {
            store(past + (d->width - 1) * channels + c, load(x + c));
            vec sum = splat(0);
            for (long tap = 0; tap < d->width; tap++) {
                vec input = load(past + tap * channels + c);
                sum = fmadd(input, load(d->taps + tap * channels + c), sum);
                if (tap) store(past + (tap - 1) * channels + c, input);
            }
            store(x + c, silu(sum));
        }
}

/* Some columns of state[key_dim][dim], for one token. q and k are not yet normalised. */
INLINE void update_columns(const int vecs, const DeltaNet *d, float *state, const float *q, const float *k,
                           const float *v, float k_scale, float decay, float beta, float *out) {
    vec delta[4], sums[4];
    UNROLL for (int c = 0; c < vecs; c++) delta[c] = sums[c] = splat(0);
    for (long i = 0; i < d->key_dim; i++)
        UNROLL for (int c = 0; c < vecs; c++) delta[c] = fmadd(splat(k[i]), load(state + i * d->dim + c * LANES), delta[c]);
    UNROLL for (int c = 0; c < vecs; c++)
        delta[c] = (load(v + c * LANES) - delta[c] * splat(decay * k_scale)) * splat(beta * k_scale);
    for (long i = 0; i < d->key_dim; i++)
        UNROLL for (int c = 0; c < vecs; c++) {
            vec updated = fmadd(splat(k[i]), delta[c], load(state + i * d->dim + c * LANES) * splat(decay));
            store(state + i * d->dim + c * LANES, updated);
            sums[c] = fmadd(splat(q[i]), updated, sums[c]);
        }
    UNROLL for (int c = 0; c < vecs; c++) store(out + c * LANES, sums[c]);
}

static void recur(const DeltaNet *d, const float *qkv, long head, float a, float b, float *state, float *z) {
    const float *q = qkv + head / (d->heads / d->key_heads) * d->key_dim, *k = q + d->key_heads * d->key_dim;
    const float *v = qkv + 2 * d->key_heads * d->key_dim + head * d->dim;
    float q_scale = 1 / sqrtf((sum_of_squares(q, d->key_dim) + 1e-6f) * d->key_dim);
    float k_scale = 1 / sqrtf(sum_of_squares(k, d->key_dim) + 1e-6f), beta = 1 / (1 + expf(-b)), out[d->dim];
    a += d->shift[head];
    float decay = exponential(splat(d->rate[head] * (a > 20 ? a : log1pf(expf(a)))))[0];
    long c = 0;
    for (; c + 4 * LANES <= d->dim; c += 4 * LANES) update_columns(4, d, state + c, q, k, v + c, k_scale, decay, beta, out + c);
    for (; c < d->dim; c += LANES) update_columns(1, d, state + c, q, k, v + c, k_scale, decay, beta, out + c);
    vec scale = splat(q_scale / sqrtf(sum_of_squares(out, d->dim) * q_scale * q_scale / d->dim + d->epsilon));
    for (c = 0; c < d->dim; c += LANES) store(z + c, load(out + c) * scale * load(d->gain + c) * silu(load(z + c)));
}

typedef struct {
    const DeltaNet *d;
    float *pasts, *states;
    const Chunks *chunks;
    float *qkv;         /* [rows][channels], overwritten */
    const float *a, *b; /* [rows][heads] */
    float *z;           /* [rows][heads][dim], which becomes the result */
} DeltaStep;

long hub_delta_net(Worker *worker, const void *arguments, float *scratch) {
    if (!scratch) return 0;
    const DeltaStep s = *(const DeltaStep *)arguments;
    const DeltaNet *d = s.d;
    long channels = 2 * d->key_heads * d->key_dim + d->heads * d->dim, parts = ceil_div(channels, CHANNELS);
    PHASE(worker, task, s.chunks->count * parts) {
        const Chunk *chunk = s.chunks->each + task / parts;
        long from = task % parts * CHANNELS;
        convolve(d, s.qkv + chunk->row * channels, chunk->count, channels, s.pasts + chunk->place * d->width * channels,
                 from, least(channels, from + CHANNELS));
    }
    PHASE(worker, task, s.chunks->count * d->heads) {
        const Chunk *chunk = s.chunks->each + task / d->heads;
        long head = task % d->heads;
        float *state = s.states + (chunk->place * d->heads + head) * d->key_dim * d->dim;
        for (long row = chunk->row; row < chunk->row + chunk->count; row++) {
            long at = row * d->heads + head;
            recur(d, s.qkv + row * channels, head, s.a[at], s.b[at], state, s.z + at * d->dim);
        }
    }
    return 0;
}
