/* Runs a list of the generic runner's kernels on one team of threads. See recording.py, which writes the lists. */

/* Called first without scratch, a kernel only says how many floats of it it needs. All of its arguments are 64 bits. */
typedef long Kernel(Worker *worker, const void *arguments, float *scratch);

typedef struct { Kernel *kernel; int64_t length, arguments[]; } Call;
typedef struct { const Call *first, *end; float *scratch; } Calls;

INLINE const Call *next_call(const Call *call) { return (const Call *)(call->arguments + call->length); }

static void run_calls(Worker *worker, const void *context) {
    const Calls *calls = context;
    for (const Call *call = calls->first; call < calls->end; call = next_call(call))
        call->kernel(worker, call->arguments, calls->scratch);
}

/* Returns 0 when out of memory. */
int hub_run(const int64_t *words, long length, int threads) {
    Calls calls = {(const Call *)words, (const Call *)(words + length)};
    long floats = 1;
    for (const Call *call = calls.first; call < calls.end; call = next_call(call)) {
        long needed = call->kernel(&(Worker){.threads = threads}, call->arguments, NULL);
        if (needed > floats) floats = needed;
    }
    calls.scratch = aligned_alloc(64, ceil_div(floats, 16) * 64);
    if (!calls.scratch) return 0;
    run_team(threads, run_calls, &calls);
    free(calls.scratch);
    return 1;
}
