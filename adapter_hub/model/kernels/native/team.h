/* Threads walk the same list of phases and claim its tasks in runs. A phase starts when the tasks
   before it are done, not when all threads arrive, so a thread that lost its core while idle delays nobody. */
#include <sched.h>
#include <stdatomic.h>

#define SHARES 64 /* at most; any further threads double up */

typedef struct {
    _Alignas(128) atomic_long done; /* Apple's cache lines are this long */
    struct { _Alignas(128) atomic_long claimed; } shares[SHARES]; /* up to this task's number */
} Team;

typedef struct {
    Team *team;
    long threads;
    long index;      /* of this thread, from 0 */
    long first, end; /* the current phase's task numbers */
    long emptied;    /* how many of its shares this thread has seen the end of */
    long run_left;   /* tasks that it has claimed, and has yet to finish */
    long unreported; /* tasks that it has claimed, and has not added to `done` */
} Worker;

#define SPINS 1000 /* before a waiting thread offers its core to another */

INLINE void back_off(int spins) {
    if (spins < SPINS) pause_briefly();
    else sched_yield();
}

/* Each thread starts on its own share of a phase, which reads memory in order and touches no other thread's cache
   line. It takes half of what is left at a time, and then helps with the next share, so that all end together. */
static long claim(Worker *worker) {
    const long shares = least(worker->threads, SHARES), tasks = worker->end - worker->first;
    for (; worker->emptied < shares; worker->emptied++) {
        long share = (worker->index + worker->emptied) % shares;
        long start = worker->first + ceil_div(tasks * share, shares);
        long end = worker->first + ceil_div(tasks * (share + 1), shares);
        atomic_long *claimed = &worker->team->shares[share].claimed;
        for (long seen = start < end ? atomic_load(claimed) : end; seen < end;) {
            long task = seen > start ? seen : start, run = ceil_div(end - task, 2);
            if (!atomic_compare_exchange_weak(claimed, &seen, task + run)) continue;
            worker->run_left = run, worker->unreported += run;
            return task - worker->first;
        }
        if (worker->unreported) atomic_fetch_add(&worker->team->done, worker->unreported);
        worker->unreported = 0;
    }
    return -1;
}

static long begin_phase(Worker *worker, long tasks) {
    worker->first = worker->end;
    worker->end += tasks;
    worker->emptied = 0;
    for (int spins = 0; atomic_load(&worker->team->done) < worker->first; spins++) back_off(spins);
    return claim(worker);
}

INLINE long next_task(Worker *worker, long task) { return --worker->run_left ? task + 1 : claim(worker); }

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
