// Runs one block of rank.cu on the calling thread. Each of the block's threads is a coroutine.
//
// Between two barriers the threads run one after another, in a random order. So a thread gets as far ahead of
// the others as the barriers allow, and a missing barrier shows.

// A fortified longjmp refuses to change stacks, and swapcontext would make a system call each time.
#undef _FORTIFY_SOURCE
#include <setjmp.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define STACK_BYTES (32 * 1024)
#define RETURNED 0

typedef unsigned long long Address;
struct Wide;

// The methods of `Bus`, in bus.rs.
struct Callbacks {
    unsigned long long (*load)(void *bus, Address address, unsigned bytes);
    void (*store)(void *bus, Address address, unsigned bytes, unsigned long long value);
    void (*load_slot)(void *bus, Address address, void *wide);
    void (*store_slot)(void *bus, unsigned thread, Address address, const void *wide);
    void (*fence)(void *bus, unsigned thread);
    void (*barrier)(void *bus);
    unsigned long long (*nanoseconds)(void *bus);
};

struct Thread {
    jmp_buf resume;
    // The line of the barrier at which it waits, or RETURNED.
    int line;
};

static __thread struct { unsigned x; } threadIdx, blockIdx, blockDim;
static __thread struct {
    const struct Callbacks *callbacks;
    void *bus;
    const struct RankProgram *program;
    struct Block *block;
    struct Thread *threads;
    jmp_buf scheduler;
} running;

static void stop_at(int line) {
    struct Thread *thread = &running.threads[threadIdx.x];
    thread->line = line;
    if (!_setjmp(thread->resume)) _longjmp(running.scheduler, 1);
}

#define sync_block() stop_at(__LINE__)
static unsigned load_32(Address address) { return running.callbacks->load(running.bus, address, 4); }
static unsigned long long load_64(Address address) { return running.callbacks->load(running.bus, address, 8); }
static void store_32(Address address, unsigned value) { running.callbacks->store(running.bus, address, 4, value); }
static void store_64(Address address, unsigned long long value) { running.callbacks->store(running.bus, address, 8, value); }
static void fence(void) { running.callbacks->fence(running.bus, threadIdx.x); }
static void add_in_block(unsigned *word, unsigned value) { *word += value; }
static unsigned long long nanoseconds(void) { return running.callbacks->nanoseconds(running.bus); }
static struct Wide load_slot(Address address);
static void store_slot(Address address, struct Wide wide);

#include "rank.cu"

static struct Wide load_slot(Address address) {
    struct Wide wide;
    running.callbacks->load_slot(running.bus, address, &wide);
    return wide;
}

static void store_slot(Address address, struct Wide wide) { running.callbacks->store_slot(running.bus, threadIdx.x, address, &wide); }

static void run_thread(void) {
    // The scheduler chooses which thread begins.
    stop_at(__LINE__);
    run_block(running.program, running.block);
    stop_at(RETURNED);
}

static void create(unsigned thread, char *stack) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK_BYTES};
    context.uc_link = NULL;
    makecontext(&context, run_thread, 0);
    threadIdx.x = thread;
    if (!_setjmp(running.scheduler)) setcontext(&context);
}

static void resume(unsigned thread) {
    threadIdx.x = thread;
    if (!_setjmp(running.scheduler)) _longjmp(running.threads[thread].resume, 1);
}

// Returns zero, or the line of a barrier that only some of the threads have come to.
int run(const struct RankProgram *program, unsigned index, unsigned count, unsigned seed, const struct Callbacks *callbacks, void *bus) {
    struct Block block;
    // Shared memory begins with whatever was there.
    memset(&block, seed | 1, sizeof block);
    struct Thread threads[count];
    unsigned order[count];
    char *stacks = malloc((size_t)count * STACK_BYTES);
    blockIdx.x = index;
    blockDim.x = count;
    running = (typeof(running)){callbacks, bus, program, &block, threads};
    for (unsigned thread = 0; thread < count; thread++) {
        create(thread, stacks + (size_t)thread * STACK_BYTES);
        order[thread] = thread;
    }
    int diverged = 0;
    while (!diverged && threads[0].line != RETURNED) {
        for (unsigned left = count; left; left--) {
            const unsigned chosen = rand_r(&seed) % left, thread = order[chosen];
            order[chosen] = order[left - 1];
            order[left - 1] = thread;
            resume(thread);
        }
        for (unsigned thread = 1; thread < count; thread++) {
            if (threads[thread].line != threads[0].line) diverged = threads[thread].line ? threads[thread].line : threads[0].line;
        }
        callbacks->barrier(bus);
    }
    free(stacks);
    return diverged;
}
