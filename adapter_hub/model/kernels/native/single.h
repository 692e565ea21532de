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

#include "calls.h"

typedef struct { int64_t rows, span_count; Span spans[]; } AdaptedRows;

/* `module` is the place in the adapters' tables of the first projection that the call uses. */
typedef struct { const Layer *layer; int64_t module; const AdaptedRows *adapted; const float *x; float *y; } Project;

/* A step of one layer, in which projection `kind` is the call's module. */
static Step one_layer_step(const Project *call, int kind, const Model *model, Span *spans) {
    const AdaptedRows *a = call->adapted;
    for (long i = 0; i < a->span_count; i++) spans[i] = a->spans[i], spans[i].loras += call->module - kind;
    return (Step){.model = model, .spans = spans, .span_count = a->span_count, .rows = a->rows,
                  .rank = padded_rank(spans, a->span_count)};
}

/* y = one projection of x, with each span's adapter. The weight and the bias are the first of the layer. */
long hub_project(Worker *worker, const void *arguments, float *scratch) {
    const Project *call = arguments;
    const Matrix *m = call->layer->weights;
    Span spans[call->adapted->span_count + 1];
    Model model = {.layers = call->layer};
    Step s = one_layer_step(call, Q, &model, spans);
    long shrunk = ceil_div(s.rows * s.rank, 16) * 16, panels = panels_in(m);
    if (!scratch) return shrunk + s.rows * rounded_floats(m->inputs);
    s.shrunk = scratch, s.rounded = scratch + shrunk;
    _Alignas(64) float sums[TASK_ROWS * PANEL];
    prepare_input(worker, &s, 0, Q, 1, call->x);
    PHASE(worker, task, panels * ceil_div(s.rows, TASK_ROWS)) {
        long panel = task % panels, row = task / panels * TASK_ROWS, count = least(TASK_ROWS, s.rows - row);
        project_panel(&s, 0, Q, call->x, panel, row, count, sums);
        store_panel(m, panel, sums, count, call->y + row * m->outputs);
    }
    return 0;
}

/* y = down(silu(gate(x)) * up(x)), with those three of the layer, which follow each other in the adapters' tables. */
long hub_gated_mlp(Worker *worker, const void *arguments, float *scratch) {
    const Project *call = arguments;
    const Matrix *gate = &call->layer->weights[GATE];
    Span spans[call->adapted->span_count + 1];
    Model model = {.layers = call->layer};
    Step s = one_layer_step(call, GATE, &model, spans);
    long shrunk = ceil_div(s.rows * KINDS * s.rank, 16) * 16, hidden = call->layer->weights[DOWN].outputs;
    if (!scratch) return shrunk + s.rows * (gate->outputs + rounded_floats(gate->inputs + gate->outputs));
    s.shrunk = scratch, s.outputs[GATE] = scratch + shrunk, s.rounded = s.outputs[GATE] + s.rows * gate->outputs;
    s.outputs[DOWN] = call->y;
    PHASE(worker, row, s.rows) memset(call->y + row * hidden, 0, hidden * sizeof(float));
    project(worker, &s, 0, GATE, 2, call->x);
    project(worker, &s, 0, DOWN, 1, s.outputs[GATE]);
    return 0;
}
