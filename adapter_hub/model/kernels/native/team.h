/* Threads walk the same list of phases and claim its tasks in runs. A phase starts when the tasks
   before it are done, not when all threads arrive, so a thread that lost its core while idle delays nobody. */
#include <omp.h>
#include <sched.h>
#include <stdatomic.h>

typedef struct {
    _Alignas(64) atomic_long claimed;
    _Alignas(64) atomic_long done;
} Team;

typedef struct {
    Team *team;
    long threads;
    long index;         /* of this thread, from 0 */
    long first, end;    /* the current phase's task numbers */
    long run, run_left; /* how many tasks this thread last claimed, and has yet to finish */
} Worker;

/* Long runs first, which read memory in order; then ever shorter ones, so that the threads end together. */
static long claim(Worker *worker) {
    long task = atomic_load(&worker->team->claimed);
    while (task < worker->end) {
        worker->run = worker->run_left = ceil_div(worker->end - task, 2 * worker->threads);
        if (atomic_compare_exchange_weak(&worker->team->claimed, &task, task + worker->run))
            return task - worker->first;
    }
    return -1;
}

static long begin_phase(Worker *worker, long tasks) {
    worker->first = worker->end;
    worker->end += tasks;
    for (int spins = 0; atomic_load(&worker->team->done) < worker->first; spins++) {
        if (spins < 1000) pause_briefly();
        else sched_yield();
    }
    return claim(worker);
}

static long next_task(Worker *worker, long task) {
    if (--worker->run_left) return task + 1;
    atomic_fetch_add(&worker->team->done, worker->run);
    return claim(worker);
}

#define PHASE(worker, task, tasks) \
    for (long task = begin_phase(worker, tasks); task >= 0; task = next_task(worker, task))

typedef void Work(Worker *worker, const void *context);

/* Calls `work` on up to so many threads, and returns when all its phases are done. All that it writes to shared
   memory must be in a PHASE, since any thread but the caller may come late or not at all. */
static void run_team(int threads, Work *work, const void *context) {
    Team team = {0};
    if (threads == 1) return work(&(Worker){.team = &team, .threads = 1}, context);
#pragma omp parallel num_threads(threads)
    work(&(Worker){.team = &team, .threads = threads, .index = omp_get_thread_num()}, context);
}
