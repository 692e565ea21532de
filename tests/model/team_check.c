/* Work for team.h's threads that shows when they are absent or out of step. See test_arm.py. */
#include <unistd.h>

#include "../../adapter_hub/model/kernels/native/vector.h"
#include "../../adapter_hub/model/kernels/native/team.h"

enum { TASKS = 37, PHASES = 4 };

static void meet(Worker *worker, const void *context) {
    atomic_int *present = (atomic_int *)context;
    volatile char deep[2 << 20]; /* more stack than macOS gives a thread unasked */
    deep[0] = 0;
    *present |= 1 << worker->index;
    for (int waited = 0; waited < 20000 && __builtin_popcount(*present) < worker->threads; waited++) usleep(1000);
}

/* How many threads, each with an index of its own, are in the work at once. */
int threads_that_meet(int threads) {
    atomic_int present = 0;
    usleep(50000); /* so that the pool has gone to sleep */
    run_team(threads, meet, &present);
    return __builtin_popcount(present);
}

/* Each task adds up all that the phase before it wrote. */
static void add_up(Worker *worker, const void *context) {
    long (*sums)[TASKS] = (long (*)[TASKS])context;
    for (int phase = 1; phase <= PHASES; phase++)
        PHASE(worker, task, TASKS) {
            if (task % 16 == 5) sched_yield(); /* lets another thread overtake, even on one core */
            for (int i = 0; i < TASKS; i++) sums[phase][task] += sums[phase - 1][i];
        }
}

int wrong_sums(int threads, int calls) {
    int wrong = 0;
    while (calls--) {
        long sums[PHASES + 1][TASKS] = {{1}};
        run_team(threads, add_up, sums);
        for (int task = 0; task < TASKS; task++) wrong += sums[PHASES][task] != TASKS * TASKS * TASKS;
    }
    return wrong;
}
