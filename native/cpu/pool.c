// One pool of workers that share a job's items with its caller. WebAssembly has the caller alone.
#define _GNU_SOURCE
#include "pool.h"

#include <stdatomic.h>

// Pyodide provides these when it loads the module.
void *malloc(size_t);
void free(void *);

typedef struct {
    size_t bytes;
} Scratch;

enum { MAX_STRETCHES = 64 };

// The items that one thread starts on. They are the same from call to call, and so may still be in its core's cache.
typedef struct {
    _Alignas(CACHE_LINE) _Atomic isize next;
    isize end;
} Stretch;

typedef struct {
    Task task;
    const void *context;
    isize stretch_count, grain;
    size_t scratch_bytes;
    Stretch *stretches;
} Job;

// Scratch is kept between jobs, because fresh pages cost more than a small product.
static Scratch *resized(Scratch *scratch, size_t bytes) {
    // Spare room would hide an overrun from AddressSanitizer.
    if (scratch && scratch->bytes >= bytes && !__has_feature(address_sanitizer)) return scratch;
    free(scratch);
    scratch = malloc(sizeof(Scratch) + CACHE_LINE + bytes);
    if (scratch) scratch->bytes = bytes;
    return scratch;
}

// A thread that is done with its own stretch helps with the others.
static void work(const Job *job, isize thread, Scratch *scratch) {
    char *memory = (char *)(scratch + 1);
    memory += -(uintptr_t)memory % CACHE_LINE;
    for (isize i = 0; i < job->stretch_count; i++) {
        Stretch *stretch = job->stretches + (thread + i) % job->stretch_count;
        isize first, end = stretch->end;
        while (stretch->next < end && (first = atomic_fetch_add(&stretch->next, job->grain)) < end)
            job->task(job->context, first, min(first + job->grain, end), memory);
    }
}

static _Atomic isize thread_limit;

// 0 follows the affinity.
EXPORT void lm_set_threads(isize count) { thread_limit = count; }

#ifdef __wasm__
EXPORT isize lm_threads(void) { return 1; }

static int is_awake(void) { return 0; }
static void share(Job *job, isize helpers, Scratch *scratch) { work(job, 0, scratch); }
#else
#include "system.h"

// About 0.1 ms: it spans the gap between two layers, and then leaves the cores to the BLAS's threads.
enum { SPINS = 4000 };

static struct {
    _Atomic int taken;
    // The open job has `seats` left. Its caller waits only for workers that sat down, never for one that is asleep.
    Job *job;
    _Atomic isize seats, finished, asleep, started;
    isize workers;
} pool;

EXPORT isize lm_threads(void) {
    isize limit = thread_limit;
    return limit ? limit : usable_cores();
}

static void forget_workers(void) { pool.taken = pool.seats = pool.asleep = pool.started = pool.workers = 0; }

static int is_awake(void) { return pool.started > pool.asleep; }

static void wait_for_seat(void) {
    for (int spins = 0;; spins++) {
        isize seats = pool.seats;
        if (seats > 0 && atomic_compare_exchange_weak(&pool.seats, &seats, seats - 1)) return;
        relax();
        if (spins < SPINS) continue;
        lock();
        pool.asleep++;
        if (pool.seats == 0) sleep_unlocked();
        pool.asleep--;
        unlock();
        spins = 0;
    }
}

static void serve(void) {
    isize thread = ++pool.started;
    for (Scratch *scratch = NULL;; pool.finished++) {
        wait_for_seat();
        scratch = resized(scratch, pool.job->scratch_bytes);
        if (scratch) work(pool.job, thread, scratch);
    }
}

static void share(Job *job, isize helpers, Scratch *scratch) {
    // While another caller has the pool the cores are busy, so this one works alone.
    if (atomic_exchange(&pool.taken, 1)) {
        work(job, 0, scratch);
        return;
    }
    while (pool.workers < helpers && start_thread()) pool.workers++;
    pool.job = job;
    pool.finished = 0;
    pool.seats = helpers;
    if (pool.workers - pool.asleep < helpers) {
        lock();
        for (isize awake = pool.workers - pool.asleep; awake < helpers; awake++) wake_one();
        unlock();
    }
    work(job, 0, scratch);
    isize seated = helpers - atomic_exchange(&pool.seats, 0);
    for (isize spins = 0; pool.finished < seated; spins++) spins < SPINS ? relax() : yield();
    pool.taken = 0;
}
#endif

isize threads_for(double nanoseconds) {
    // Waking a thread costs about half of the longer time. Workers that still spin after the last job are far cheaper.
    double worthwhile = nanoseconds / (is_awake() ? 4e3 : 20e3);
    if (worthwhile < 2) return 1;
    isize threads = lm_threads();
    return worthwhile < threads ? (isize)worthwhile : threads;
}

int run_tasks(Task task, const void *context, isize count, isize threads, size_t scratch_bytes) {
    static _Atomic(Scratch *) spare;
    Scratch *scratch = resized(atomic_exchange(&spare, NULL), scratch_bytes);
    if (!scratch) return OUT_OF_MEMORY;
    threads = min(threads, count);
    Stretch stretches[MAX_STRETCHES];
    // Many turns for each thread even out a late start or a slow core.
    isize grain = threads > 1 ? ceil_div(count, 16 * threads) : count;
    Job job = {task, context, min(max(threads, 1), MAX_STRETCHES), grain, scratch_bytes, stretches};
    isize length = count / job.stretch_count, longer = count % job.stretch_count;
    for (isize i = 0, start = 0; i < job.stretch_count; i++) {
        atomic_init(&stretches[i].next, start);
        stretches[i].end = start += length + (i < longer);
    }
    threads > 1 ? share(&job, threads - 1, scratch) : work(&job, 0, scratch);
    free(atomic_exchange(&spare, scratch));
    return OK;
}
