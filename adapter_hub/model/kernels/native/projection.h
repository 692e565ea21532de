/* The base's matmuls with each row's own adapter. Part of decoder.c. */

INLINE float *shrunk_at(const Step *s, int kind, long row) { return s->shrunk + (kind * s->rows + row) * s->rank; }

INLINE long strips_in(const Span *span) { return ceil_div(span->count, STRIP_ROWS); }

/* shrunk = scale * x @ A, for some of one adapter's rows */
static void shrink(const Step *s, long strip, long layer, int kind, const float *x) {
    const Span *span = s->spans;
    while (strip >= strips_in(span)) strip -= strips_in(span++);
    const Lora *lora = &span->loras[layer * KINDS + kind];
    if (!lora->a.outputs) return;
    long row = span->row + strip * STRIP_ROWS, rows = least(STRIP_ROWS, span->count - strip * STRIP_ROWS);
    float *out = shrunk_at(s, kind, row);
    fetch_early(lora->a.data, AHEAD);
    memset(out, 0, rows * s->rank * sizeof(float));
    for (long panel = 0; panel < panels_in(&lora->a); panel++)
        multiply_panel(&lora->a, panel, x + row * lora->a.inputs, lora->a.inputs, rows, out + panel * lora->a.width, s->rank);
    for (long i = 0; i < rows * s->rank; i += LANES) store(out + i, load(out + i) * splat(lora->scale));
}

/* One phase for all that projections need of their input: each adapter's shrunk rows, and x as integers. */
static void prepare_input(Worker *worker, const Step *s, long layer, int first, int kinds, const float *x) {
    const Matrix *weights = s->model->layers[layer].weights;
    long inputs = weights[first].inputs, shrinks = 0, integer = 0, floors = 0;
    for (long i = 0; i < s->span_count; i++) shrinks += strips_in(&s->spans[i]) * kinds;
    for (int kind = first; kind < first + kinds; kind++)
        integer |= weights[kind].integer, floors |= weights[kind].format == Q4_K;
    Rounded rounded = rounded_in(s->rounded, s->rows, inputs);
    PHASE(worker, task, shrinks + integer * ceil_div(s->rows, SMALL_ROWS)) {
        long from = (task - shrinks) * SMALL_ROWS;
        if (task < shrinks) shrink(s, task / kinds, layer, first + task % kinds, x);
        else
            for (long row = from; row < least(s->rows, from + SMALL_ROWS); row++)
                round_row(&rounded, row, x + row * inputs, &weights[first], floors);
    }
}

/* sums[rows][PANEL] = x[row : row + rows] @ one panel */
static void multiply_base(const Matrix *m, long panel, const float *x, Rounded rounded, long row, long rows,
                          float *sums) {
    memset(sums, 0, rows * PANEL * sizeof(float));
    if (m->integer) multiply_integer_panel(m, panel, &rounded, row, rows, sums);
    else multiply_panel(m, panel, x + row * m->inputs, m->inputs, rows, sums, PANEL);
}

/* sums = gain * (x @ W + shrunk @ B + the adapter's bias) + the base's bias, for one panel and some rows */
static void project_panel(const Step *s, long layer, int kind, const float *x, long panel, long row, long rows,
                          float *sums) {
    const Layer *weights = &s->model->layers[layer];
    const Matrix *m = &weights->weights[kind];
    long column = panel * PANEL, columns = least(PANEL, m->outputs - column);
    multiply_base(m, panel, x, rounded_in(s->rounded, s->rows, m->inputs), row, rows, sums);
    for (const Span *span = s->spans; span < s->spans + s->span_count; span++) {
        const Lora *lora = &span->loras[layer * KINDS + kind];
        long from = span->row > row ? span->row : row, count = least(span->row + span->count, row + rows) - from;
        if (count <= 0 || !lora->a.outputs) continue;
        float *own = sums + (from - row) * PANEL;
        multiply_panel(&lora->b, panel, shrunk_at(s, kind, from), s->rank, count, own, PANEL);
        if (!lora->bias && !lora->gain) continue;
        for (long r = 0; r < count; r++)
            for (long c = 0; c < columns; c += LANES) {
                vec y = load(own + r * PANEL + c);
                if (lora->bias) y += load(lora->bias + column + c);
                if (lora->gain) y *= load(lora->gain + column + c);
                store(own + r * PANEL + c, y);
            }
    }
    if (weights->biases[kind])
        for (long r = 0; r < rows; r++)
            for (long c = 0; c < columns; c += LANES)
                *(vec *)(sums + r * PANEL + c) += load(weights->biases[kind] + column + c);
}

/* One phase for projections that read the same input. O and DOWN add to the residual stream; GATE is
   multiplied by UP on the spot. */
static void project(Worker *worker, const Step *s, long layer, int first, int kinds, const float *x) {
    const Matrix *weights = s->model->layers[layer].weights;
    _Alignas(64) float sums[TASK_ROWS * PANEL], up[TASK_ROWS * PANEL];
    prepare_input(worker, s, layer, first, kinds, x);
    long panels = 0, batches = ceil_div(s->rows, TASK_ROWS), batch = ceil_div(s->rows, batches);
    for (int kind = first; kind < first + kinds; kind++) panels += kind == UP ? 0 : panels_in(&weights[kind]);
    PHASE(worker, task, panels * ceil_div(s->rows, batch)) {
        long panel = task % panels, row = task / panels * batch, rows = least(batch, s->rows - row);
        int kind = first;
        while (panel >= panels_in(&weights[kind])) panel -= panels_in(&weights[kind++]);
        project_panel(s, layer, kind, x, panel, row, rows, sums);
        if (kind == GATE) project_panel(s, layer, UP, x, panel, row, rows, up);
        long outputs = weights[kind].outputs, columns = least(PANEL, outputs - panel * PANEL);
        for (long r = 0; r < rows; r++)
            for (long c = 0; c < columns; c += LANES) {
                float *to = s->outputs[kind] + (row + r) * outputs + panel * PANEL + c;
                vec y = load(sums + r * PANEL + c);
                if (kind == GATE) y = y / (splat(1) + exponential(-y)) * load(up + r * PANEL + c);
                if (kind == O || kind == DOWN) y += load(to);
                store(to, y);
            }
    }
}
