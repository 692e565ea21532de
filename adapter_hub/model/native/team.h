/* Threads walk the same list of phases and claim its tasks one at a time. A phase starts when the tasks
   before it are done, not when all threads arrive, so a thread that lost its core while idle delays nobody. */
#include <sched.h>
#include <stdatomic.h>

typedef struct {
    _Alignas(64) atomic_long claimed;
    _Alignas(64) atomic_long done;
} Team;

typedef struct {
    Team *team;
    long first, end; /* the current phase's task numbers */
} Worker;

static long claim(Worker *worker) {
    long task = atomic_load(&worker->team->claimed);
    while (task < worker->end)
        if (atomic_compare_exchange_weak(&worker->team->claimed, &task, task + 1)) return task - worker->first;
    return -1;
}

static long begin_phase(Worker *worker, long tasks) {
    worker->first = worker->end;
    worker->end += tasks;
    for (int spins = 0; atomic_load(&worker->team->done) < worker->first; spins++) {
        if (spins < 1000) _mm_pause();
        else sched_yield();
    }
    return claim(worker);
}

static long next_task(Worker *worker) {
    atomic_fetch_add(&worker->team->done, 1);
    return claim(worker);
}

#define PHASE(worker, task, tasks) \
    for (long task = begin_phase(worker, tasks); task >= 0; task = next_task(worker))
