/* Threads walk the same list of phases and claim its tasks in runs. A phase starts when the tasks
   before it are done, not when all threads arrive, so a thread that lost its core while idle delays nobody. */
#include <sched.h>
#include <stdatomic.h>

typedef struct {
    _Alignas(128) atomic_long claimed; /* Apple's cache lines are this long */
    _Alignas(128) atomic_long done;
} Team;

typedef struct {
    Team *team;
    long threads;
    long index;         /* of this thread, from 0 */
    long first, end;    /* the current phase's task numbers */
    long run, run_left; /* how many tasks this thread last claimed, and has yet to finish */
} Worker;

#define SPINS 1000 /* before a waiting thread offers its core to another */

INLINE void back_off(int spins) {
    if (spins < SPINS) pause_briefly();
    else sched_yield();
}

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
    for (int spins = 0; atomic_load(&worker->team->done) < worker->first; spins++) back_off(spins);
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

#ifdef _OPENMP /* whose threads are torch's own */
#include <omp.h>

static void run_together(int threads, Work *work, const void *context) {
    Team team = {0};
#pragma omp parallel num_threads(threads)
    work(&(Worker){.team = &team, .threads = threads, .index = omp_get_thread_num()}, context);
}

#else /* Apple's clang has no OpenMP, so a pool of threads helps whoever calls */
#include <pthread.h>

#define IDLE_SPINS (SPINS + 300) /* long enough to stay awake between the calls of one step */
#define HELPER_STACK (8 << 20)   /* as on Linux; macOS would give 512 KB */

typedef struct Opening {
    Team team;
    Work *work;
    const void *context;
    int threads, joined;
    atomic_int helping;
    struct Opening *next;
} Opening;

static struct {
    pthread_mutex_t lock;
    pthread_cond_t opened;
    Opening *_Atomic openings; /* the teams that are short of threads */
    int helpers;
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

/* The lock is held for far less time than it takes to sleep on it. */
static void lock_pool(void) {
    for (int spins = 0; pthread_mutex_trylock(&pool.lock); spins++) back_off(spins);
}

static Opening *join_a_team(long *index) {
    for (int spins = 0; spins < IDLE_SPINS && !pool.openings; spins++) back_off(spins);
    lock_pool();
    while (!pool.openings) pthread_cond_wait(&pool.opened, &pool.lock);
    Opening *opening = pool.openings;
    *index = opening->joined++;
    opening->helping++;
    if (opening->joined == opening->threads) pool.openings = opening->next;
    pthread_mutex_unlock(&pool.lock);
    return opening;
}

static void *keep_helping(void *unused) {
    for (;;) {
        long index;
        Opening *opening = join_a_team(&index);
        opening->work(&(Worker){.team = &opening->team, .threads = opening->threads, .index = index}, opening->context);
        opening->helping--;
    }
    return NULL;
}

/* Where the system refuses a thread, the others do its share. */
static void grow_pool(int helpers) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, HELPER_STACK);
    while (pool.helpers < helpers && !pthread_create(&thread, &attributes, keep_helping, NULL)) pool.helpers++;
    pthread_attr_destroy(&attributes);
}

static void open_team(Opening *opening) {
    lock_pool();
    if (pool.helpers < opening->threads - 1) grow_pool(opening->threads - 1);
    opening->next = pool.openings;
    pool.openings = opening;
    pthread_mutex_unlock(&pool.lock);
    pthread_cond_broadcast(&pool.opened);
}

static void close_team(Opening *opening) {
    lock_pool();
    if (pool.openings == opening) pool.openings = opening->next;
    for (Opening *other = pool.openings; other; other = other->next)
        if (other->next == opening) other->next = opening->next;
    pthread_mutex_unlock(&pool.lock);
}

static void run_together(int threads, Work *work, const void *context) {
    Opening opening = {.work = work, .context = context, .threads = threads, .joined = 1};
    open_team(&opening);
    work(&(Worker){.team = &opening.team, .threads = threads}, context);
    close_team(&opening);
    for (int spins = 0; opening.helping; spins++) back_off(spins);
}
#endif

/* Calls `work` on up to so many threads, and returns when all its phases are done. All that it writes to shared
   memory must be in a PHASE, since any thread but the caller may come late or not at all. */
static void run_team(int threads, Work *work, const void *context) {
    if (threads > 1) run_together(threads, work, context);
    else work(&(Worker){.team = &(Team){0}, .threads = 1}, context);
}
