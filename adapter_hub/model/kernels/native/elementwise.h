/* torch's commonest elementwise operations, on strided float32 tensors. Part of layer_kinds.c. */

#define TASK_NUMBERS 4096

enum { COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, NEGATE, SIGMOID, SILU, GELU_TANH };

typedef struct { float *data; int64_t strides[4]; } Strided;
typedef struct { int64_t operation, sizes[4]; Strided out, a, b; } Elementwise;

INLINE vec apply(long operation, vec a, vec b) {
    switch (operation) {
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case DIVIDE: return a / b;
    case NEGATE: return -a;
    case SIGMOID: return splat(1) / (splat(1) + exponential(-a));
    case SILU: return silu(a);
    case GELU_TANH: /* (1 + tanh(u)) / 2 is sigmoid(2 u) */
        return a / (splat(1) + exponential(a * fmadd(a * a, splat(0.044715f), splat(1)) * splat(-1.5957691216f)));
    default: return a;
    }
}

INLINE float *line_of(const Elementwise *e, const Strided *x, long line) {
    long plane = line / e->sizes[2];
    return x->data + plane / e->sizes[1] * x->strides[0] + plane % e->sizes[1] * x->strides[1] +
           line % e->sizes[2] * x->strides[2];
}

INLINE vec load_strided(const float *x, long stride, long count) {
    if (stride == 1 && count == LANES) return load(x);
    if (stride == 0) return splat(*x);
    float lanes[LANES] = {0};
    for (long i = 0; i < count; i++) lanes[i] = x[i * stride];
    return load(lanes);
}

static void map_line(const Elementwise *e, long line, long from, long to) {
    float *out = line_of(e, &e->out, line);
    const float *a = line_of(e, &e->a, line), *b = line_of(e, &e->b, line);
    long out_stride = e->out.strides[3], a_stride = e->a.strides[3], b_stride = e->b.strides[3], operation = e->operation;
    for (long i = from; i < to; i += LANES) {
        long count = least(LANES, to - i);
        vec y = apply(operation, load_strided(a + i * a_stride, a_stride, count),
                      load_strided(b + i * b_stride, b_stride, count));
        if (out_stride == 1 && count == LANES) store(out + i, y);
        else
            for (long lane = 0; lane < count; lane++) out[(i + lane) * out_stride] = y[lane];
    }
}

/* out = operation(a, b). A task is some short lines of the last dimension, or a part of a long one. */
long hub_elementwise(Worker *worker, const void *arguments, float *scratch) {
    const Elementwise *e = arguments;
    if (!scratch) return 0;
    long width = e->sizes[3], lines = e->sizes[0] * e->sizes[1] * e->sizes[2];
    long parts = ceil_div(width, TASK_NUMBERS), together = ceil_div(TASK_NUMBERS, width);
    PHASE(worker, task, ceil_div(lines, together) * parts) {
        long first = task / parts * together, from = task % parts * TASK_NUMBERS;
        for (long line = first; line < least(lines, first + together); line++)
            map_line(e, line, from, least(width, from + TASK_NUMBERS));
    }
    return 0;
}
