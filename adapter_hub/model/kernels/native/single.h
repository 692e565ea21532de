/* One matmul as a call of its own: the head's, or a module's for the generic runner. Part of decoder.c. */

static void store_panel(const Matrix *m, long panel, const float *sums, long rows, float *y) {
    long columns = least(PANEL, m->outputs - panel * PANEL);
    for (long r = 0; r < rows; r++) {
        float *to = y + r * m->outputs + panel * PANEL;
        if (columns == PANEL) memcpy(to, sums + r * PANEL, PANEL * sizeof(float)); /* a few stores, and no call */
        else memcpy(to, sums + r * PANEL, columns * sizeof(float));
    }
}

typedef struct { const Matrix *m; const float *x; Rounded rounded; float *y; } Multiply;

static void multiply_matrix(Worker *worker, const void *context) {
    const Multiply *call = context;
    const Matrix *m = call->m;
    long panels = panels_in(m), rows = call->rounded.rows;
    _Alignas(64) float sums[TASK_ROWS * PANEL];
    PHASE(worker, task, panels * ceil_div(rows, TASK_ROWS)) {
        long panel = task % panels, row = task / panels * TASK_ROWS, count = least(TASK_ROWS, rows - row);
        multiply_base(m, panel, call->x, call->rounded, row, count, sums);
        store_panel(m, panel, sums, count, call->y + row * m->outputs);
    }
}

/* y[rows][outputs] = x[rows][inputs] @ m. Returns 0 when out of memory. */
int hub_multiply(const Matrix *m, const float *x, long rows, float *y, int threads) {
    float *memory = malloc(rows * rounded_floats(m->inputs) * sizeof(float));
    if (!memory) return 0;
    Rounded rounded = rounded_in(memory, rows, m->inputs);
    for (long row = 0; m->integer && row < rows; row++)
        round_row(&rounded, row, x + row * m->inputs, m, m->format == Q4_K);
    run_team(threads, multiply_matrix, &(Multiply){m, x, rounded, y});
    free(memory);
    return 1;
}

typedef struct { const Step *s; const float *x; float *y; } Project;

static void project_alone(Worker *worker, const void *context) {
    const Project *call = context;
    const Step *s = call->s;
    const Matrix *m = s->model->layers->weights;
    long panels = panels_in(m);
    _Alignas(64) float sums[TASK_ROWS * PANEL];
    prepare_input(worker, s, 0, Q, 1, call->x);
    PHASE(worker, task, panels * ceil_div(s->rows, TASK_ROWS)) {
        long panel = task % panels, row = task / panels * TASK_ROWS, count = least(TASK_ROWS, s->rows - row);
        project_panel(s, 0, Q, call->x, panel, row, count, sums);
        store_panel(m, panel, sums, count, call->y + row * m->outputs);
    }
}

/* y = one projection of x, with each span's adapter. The weight and the bias are the first of `layer`, and
   `module` is the projection's place in the adapters' tables. Returns 0 when out of memory. */
int hub_project(const Layer *layer, long module, const float *x, long rows, float *y, const Span *spans,
                long span_count, int threads) {
    const Matrix *m = layer->weights;
    Span own[span_count + 1];
    for (long i = 0; i < span_count; i++) own[i] = spans[i], own[i].loras += module;
    Step s = {.model = &(Model){.layers = layer}, .spans = own, .span_count = span_count, .rows = rows};
    s.rank = padded_rank(spans, span_count);
    long shrunk = ceil_div(rows * s.rank, 16) * 16;
    s.shrunk = aligned_alloc(64, ceil_div(shrunk + rows * rounded_floats(m->inputs), 16) * 64);
    if (!s.shrunk) return 0;
    s.rounded = s.shrunk + shrunk;
    run_team(threads, project_alone, &(Project){&s, x, y});
    free(s.shrunk);
    return 1;
}

static void gated_mlp(Worker *worker, const void *context) {
    const Project *call = context;
    project(worker, call->s, 0, GATE, 2, call->x);
    project(worker, call->s, 0, DOWN, 1, call->s->outputs[GATE]);
}

/* y = down(silu(gate(x)) * up(x)), with those three of `layer`. `module` is the gate's place in the adapters' tables,
   and the other two follow it. Returns 0 when out of memory. */
int hub_gated_mlp(const Layer *layer, long module, const float *x, long rows, float *y, const Span *spans,
                  long span_count, int threads) {
    long hidden = layer->weights[DOWN].outputs, inner = layer->weights[GATE].outputs;
    Span own[span_count + 1];
    for (long i = 0; i < span_count; i++) own[i] = spans[i], own[i].loras += module - GATE;
    Step s = {.model = &(Model){.layers = layer}, .spans = own, .span_count = span_count, .rows = rows};
    s.rank = padded_rank(spans, span_count);
    long shrunk = ceil_div(rows * KINDS * s.rank, 16) * 16;
    long rounded = rows * rounded_floats(layer->weights[GATE].inputs + inner);
    s.shrunk = aligned_alloc(64, ceil_div(shrunk + rows * inner + rounded, 16) * 64);
    if (!s.shrunk) return 0;
    s.outputs[GATE] = s.shrunk + shrunk, s.rounded = s.outputs[GATE] + rows * inner;
    s.outputs[DOWN] = memset(y, 0, rows * hidden * sizeof(float));
    run_team(threads, gated_mlp, &(Project){&s, x, y});
    free(s.shrunk);
    return 1;
}
