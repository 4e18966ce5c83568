// Runs one rank's part of a collective, or its sends and receives, with no help from the host.
//
// After a change, run `python3 kernels/build_ptx.py` and commit rank.ptx.
// src/driver/rank_program.rs has the same constants and structs, and says what each field means.
//
// A *task* is a collective or one message. It goes in *rounds*, in each of which a block
//
//   1. waits until each of the task's links has a full slot to read, or a free one to write,
//   2. runs each operation on one chunk, and sums what it reads from channels and writes to them,
//   3. compares the sums of what it has read with those in the writers' flags,
//   4. posts a flag for each slot that it has filled, and an acknowledgement for each that it has read.
//
// What one rank writes in a round, another reads in its next round, so a channel has two slots. A block has
// its own stripe of every slot and its own counters, and waits only for the same block of other ranks.
// Each counter has one writer. The GPU counts each link's slots in its own memory, so a graph can replay a launch.
//
// A launch runs all rounds, unless it is *staged*. Copy engines then carry each slot between its channel and a
// staging slot on this GPU, and the host queues a launch between those copies for each round. Peers cannot tell.

#include "arithmetic.cuh"

#define MOST_RANKS 16
#define MOST_TASKS 32
#define MOST_LINKS 64
#define MOST_OPERATIONS 48
#define MOST_PLACES 112
#define NO_CHANNEL 255
#define LINE_BYTES 64
#define WARP 32
#define WATCH_SLOTS 32
// So many sources are read before any is used, since each read may be a round trip over PCIe.
#define READS_AT_ONCE 4
// A wait looks for failures, and at the clock, once in so many polls.
#define POLLS_BETWEEN_LOOKS 256

enum Cause { ABORTED = 1, LATE, MISMATCHED, CORRUPTED, BAD_INPUT };
// The first slots of a watch list's page.
enum { IS_BAD, NEXT_PAGE, LOOKS_AGAIN, FIRST_WATCHED };

struct Task {
    u32 tag;
    u32 chunks;
    u32 chunk_bytes;
    u8 blocks;
    u8 first_lag;
    u8 last_lag;
    u8 unused;
};

struct Link {
    u8 task;
    u8 peer;
    u8 is_outgoing;
    u8 is_shared;
    u8 channel;
    u8 first_lag;
    u8 last_lag;
    u8 unused;
};

struct Operation {
    u64 bytes;
    u8 task;
    u8 lag;
    u8 first_place;
    u8 sources;
    u8 destinations;
    u8 takes_partial;
    u8 gives_partial;
    u8 unused;
};

struct Place {
    u64 address;
    u32 offset;
    u32 channel;
};

struct Staged {
    u32 round;
    u8 is_staged;
    u8 posts_earlier;
    u8 runs;
    u8 is_last;
};

struct RankProgram {
    u64 status;
    u64 counters[MOST_RANKS];
    u64 state;
    u64 watch_list;
    u64 is_first_look;
    u64 deadline_nanoseconds;
    u32 stripe_bytes;
    u32 stripes;
    u32 number;
    u32 reduction;
    u8 rank;
    u8 ranks;
    u8 takes_turns;
    u8 task_count;
    u8 link_count;
    u8 operation_count;
    u8 channel_count;
    u8 first_stripe;
    struct Staged staged;
    struct Task tasks[MOST_TASKS];
    struct Link links[MOST_LINKS];
    struct Operation operations[MOST_OPERATIONS];
    struct Place places[MOST_PLACES];
};

// What the threads of a block share.
struct Block {
    u32 failure;
    u32 looks;
    u32 rounds[MOST_TASKS];
    // The latest poll at which the task had a link that was not ready.
    u32 blocked_at[MOST_TASKS];
    // For each channel, the sum of all that has passed, spread over a warp's threads.
    u32 sums[MOST_LINKS][WARP];
};

// What the thread that serves a link keeps. Thread i serves link i.
struct LinkState {
    struct Link link;
    // How many slots have ever passed over the link. It wraps.
    u32 count;
    u32 round;
    u32 is_waiting;
    u32 posted_sum;
    u32 earlier_sum;
    // When a long wait was first noticed, or zero.
    u64 waiting_since;
};

#ifdef __cplusplus
INLINE u32 load_32(u64 address) { return *(const volatile u32 *)address; }
INLINE u64 load_64(u64 address) { return *(const volatile u64 *)address; }
INLINE void store_32(u64 address, u32 value) { *(volatile u32 *)address = value; }
INLINE void store_64(u64 address, u64 value) { *(volatile u64 *)address = value; }
INLINE void fence(void) { __threadfence_system(); }
INLINE void sync_block(void) { __syncthreads(); }
INLINE void add_in_block(u32 *word, u32 value) { atomicAdd(word, value); }

// A plain load could be answered from a cache, with what the slot held before.
INLINE struct Wide load_slot(u64 address) {
    struct Wide wide;
    asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(wide.words[0]), "=r"(wide.words[1]), "=r"(wide.words[2]), "=r"(wide.words[3])
                 : "l"(address)
                 : "memory");
    return wide;
}

INLINE void store_slot(u64 address, struct Wide wide) { *(struct Wide *)address = wide; }

INLINE u64 nanoseconds(void) {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}
#endif
// In C, the test's harness supplies the functions above.

INLINE u32 stripe_of(const struct RankProgram *program) { return program->first_stripe + blockIdx.x; }

// ---- Counters. Each writer has cache lines of its own.

// In host memory, a rank has two lines of status. Its kernels write their failure in the first, the rank that they have long been
// waiting for, plus one, and a count that grows whenever one gives up. Its host writes in the second a bit for each rank that is not to be waited for.
INLINE u64 failure_word(const struct RankProgram *program, u32 rank) { return program->status + 2 * rank * LINE_BYTES; }
INLINE u64 awaited_word(const struct RankProgram *program) { return failure_word(program, program->rank) + 4; }
INLINE u64 give_ups_word(const struct RankProgram *program) { return failure_word(program, program->rank) + 8; }
INLINE u64 abort_word(const struct RankProgram *program) { return failure_word(program, program->rank) + LINE_BYTES; }

// A link has two lines for each block: the writer's flags, and then the reader's acknowledgement. Each lies among the
// counters of the rank that polls it, so over a peer link a flag takes the same way as its bytes.
INLINE u64 line_of(const struct RankProgram *program, struct Link link, int is_acknowledgement) {
    const u32 writer = link.is_outgoing ? program->rank : link.peer;
    const u32 reader = link.is_outgoing ? link.peer : program->rank;
    const u32 index = ((writer * program->ranks + reader) * 2 + link.is_shared) * program->stripes + stripe_of(program);
    return program->counters[is_acknowledgement ? writer : reader] + (2 * index + is_acknowledgement) * LINE_BYTES;
}

INLINE u64 acknowledgement_word(const struct RankProgram *program, struct Link link) { return line_of(program, link, 1); }

// A flag is two words, each with the slot's count in its upper half. One has the call's tag, and the other the
// slot's sum. Two flags alternate, since a writer may be two slots ahead.
INLINE u64 flag_of(const struct RankProgram *program, struct Link link, u32 count) { return line_of(program, link, 0) + count % 2 * 16; }

// In the GPU's own memory, the first line holds the failure that ends all later launches, and whether the calls of a graph's launch
// are to read its watch list again. The counts follow, each with the sum of a staged slot whose flag has yet to be posted.
INLINE u64 looks_again_word(const struct RankProgram *program) { return program->state + 4; }

INLINE u64 count_word(const struct RankProgram *program, struct Link link) {
    const u32 index = ((stripe_of(program) * MOST_RANKS + link.peer) * 2 + link.is_outgoing) * 2 + link.is_shared;
    return program->state + LINE_BYTES + 8 * index;
}

INLINE u64 staged_sum_word(const struct RankProgram *program, struct Link link) { return count_word(program, link) + 4; }

INLINE u32 failure_of(const struct RankProgram *program, u32 cause, u32 peer) { return cause | peer << 8 | program->rank << 16; }

// ---- The watch list

// Says whether the slot tells of a failure. A page has its slots, and then two bounds for each. The host may be filling a slot,
// so a word of zero is never a failure.
INLINE int read_slot_of_list(const struct RankProgram *program, u64 page, u32 slot) {
    const u64 content = load_64(page + 8 * slot), bounds = page + 8 * WATCH_SLOTS + 16 * slot;
    if (slot == LOOKS_AGAIN && page == program->watch_list) store_32(looks_again_word(program), content);
    if (slot < FIRST_WATCHED) return slot == IS_BAD && content;
    const u64 word = content ? load_64(content) : 0;
    return word && word >= load_64(bounds) && word <= load_64(bounds + 8);
}

INLINE int has_a_bad_input(const struct RankProgram *program) {
    int is_bad = 0;
#pragma unroll 1
    for (u64 page = threadIdx.x < WATCH_SLOTS ? program->watch_list : 0, next; page; page = next) {
        next = load_64(page + 8 * NEXT_PAGE);
#pragma unroll 1
        for (u32 slot = threadIdx.x; slot < WATCH_SLOTS; slot += blockDim.x) is_bad |= read_slot_of_list(program, page, slot);
    }
    return is_bad;
}

// ---- Waiting

INLINE int has_a_slot_in(const struct RankProgram *program, struct Link link, u32 round) {
    const struct Task task = program->tasks[link.task];
    return stripe_of(program) < task.blocks && round >= link.first_lag && round < link.last_lag + task.chunks;
}

// Every call begins at the same slot, so its first two slots are free only once all earlier calls' have been read.
INLINE int has_a_free_slot(const struct RankProgram *program, const struct LinkState *own) {
    const u32 needed = own->round == own->link.first_lag ? own->count : own->count - 1;
    return (int)(load_32(acknowledgement_word(program, own->link)) - needed) >= 0;
}

INLINE int has_a_full_slot(const struct RankProgram *program, struct Block *block, struct LinkState *own) {
    const u32 count = own->count + 1;
    const u64 flag = flag_of(program, own->link, count);
    const u64 tag = load_64(flag), sum = load_64(flag + 8);
    if (tag >> 32 != count || sum >> 32 != count) return 0;
    if ((u32)tag != program->tasks[own->link.task].tag) block->failure = failure_of(program, MISMATCHED, own->link.peer);
    own->posted_sum = sum;
    fence();  // the flag before the slot's bytes
    return 1;
}

// Why a link's wait should end, unless its counter has come by now. A peer's failure is passed on as it is.
INLINE u32 look_for_failure(const struct RankProgram *program, struct LinkState *own) {
    const u32 peer = own->link.peer;
    const u64 now = nanoseconds();
    if (!own->waiting_since) own->waiting_since = now;
    store_32(awaited_word(program), peer + 1);
    u32 failure = load_32(program->state);
    if (!failure) failure = load_32(failure_word(program, peer));
    if (!failure && load_32(abort_word(program)) >> peer & 1) failure = failure_of(program, ABORTED, peer);
    const u64 waited = now > own->waiting_since ? now - own->waiting_since : 0;
    if (!failure && waited > program->deadline_nanoseconds) failure = failure_of(program, LATE, peer);
    fence();  // a peer's leaving before its last counter, since it may have done its part first
    return failure;
}

INLINE void poll_link(const struct RankProgram *program, struct Block *block, struct LinkState *own, u32 poll) {
    const u32 failure = poll % POLLS_BETWEEN_LOOKS == 0 ? look_for_failure(program, own) : 0;
    if (own->link.is_outgoing ? has_a_free_slot(program, own) : has_a_full_slot(program, block, own)) {
        if (own->waiting_since) store_32(awaited_word(program), 0);
        own->is_waiting = own->waiting_since = 0;
        return;
    }
    block->blocked_at[own->link.task] = poll;
    if (failure) block->failure = failure;
}

// Gives a bit for each of the `unfinished` tasks that can run a round, or none after a failure.
INLINE u32 wait_for_tasks(const struct RankProgram *program, struct Block *block, struct LinkState *own, u32 unfinished, u32 *poll) {
    for (;;) {
        ++*poll;
        if (own->is_waiting) poll_link(program, block, own, *poll);
        sync_block();
        const u32 failure = block->failure;
        u32 ready = unfinished;
        for (u32 task = 0; task < program->task_count; task++) ready &= ~((u32)(block->blocked_at[task] == *poll) << task);
        sync_block();
        if (failure) return 0;
        if (ready) return ready;
    }
}

// ---- Moving bytes

// The chunk of an operation that this block has in one round.
struct Chunk {
    u64 start;
    u32 bytes;
    u32 round;
};

INLINE struct Chunk chunk_of(const struct RankProgram *program, struct Operation operation, u32 number) {
    const struct Task task = program->tasks[operation.task];
    struct Chunk chunk = {((u64)number * task.blocks + stripe_of(program)) * task.chunk_bytes, 0, number + operation.lag};
    if (stripe_of(program) < task.blocks && number < task.chunks && chunk.start < operation.bytes) {
        const u64 left = operation.bytes - chunk.start;
        chunk.bytes = left < task.chunk_bytes ? left : task.chunk_bytes;
    }
    return chunk;
}

// For each word and for the position, a different value gives a different result.
INLINE u32 checksum(struct Wide wide, u32 position) {
    u32 sum = position;
    for (int word = 0; word < 4; word++) {
        sum = (sum ^ sum >> 15 ^ 0x68e31da4) * 0x9e3779b1;
        sum = (sum ^ sum >> 16 ^ wide.words[word]) * 0x85ebca6b;
    }
    sum = (sum ^ sum >> 15) * 0xc2b2ae35;
    return sum ^ sum >> 16;
}

INLINE void add_to_sum(struct Block *block, struct Place place, u32 offset, struct Wide wide) {
    if (place.channel != NO_CHANNEL) add_in_block(&block->sums[place.channel][threadIdx.x % WARP], checksum(wide, place.offset + offset));
}

INLINE u64 address_in_slot(const struct RankProgram *program, struct Place place, u32 writers_round, u32 offset) {
    return place.address + (u64)(writers_round % 2 * program->stripes + stripe_of(program)) * program->stripe_bytes + place.offset + offset;
}

// A slot always takes 16 bytes at a time. A caller's buffer may be at any address, and end anywhere.
INLINE struct Wide load_place(const struct RankProgram *program, struct Place place, struct Chunk chunk, u32 offset) {
    if (place.channel != NO_CHANNEL) return load_slot(address_in_slot(program, place, chunk.round - 1, offset));
    const u64 address = place.address + chunk.start + offset;
    const u32 left = chunk.bytes - offset;
    if (left >= 16 && address % 16 == 0) return *(const struct Wide *)address;
    u64 halves[2] = {0, 0};
#pragma unroll 1
    for (int byte = (left < 16 ? left : 16) - 1; byte >= 0; byte--) {
        halves[1] = halves[1] << 8 | halves[0] >> 56;
        halves[0] = halves[0] << 8 | ((const u8 *)address)[byte];
    }
    struct Wide wide;
    for (int half = 0; half < 2; half++) set_long(wide.words, half, halves[half]);
    return wide;
}

INLINE void store_place(const struct RankProgram *program, struct Place place, struct Chunk chunk, u32 offset, struct Wide wide) {
    const u64 address = place.address + chunk.start + offset;
    const u32 left = chunk.bytes - offset;
    if (place.channel != NO_CHANNEL) {
        store_slot(address_in_slot(program, place, chunk.round, offset), wide);
    } else if (left >= 16 && address % 16 == 0) {
        *(struct Wide *)address = wide;
    } else {
        u64 halves[2] = {get_long(wide.words, 0), get_long(wide.words, 1)};
#pragma unroll 1
        for (u32 byte = 0; byte < left && byte < 16; byte++) {
            ((u8 *)address)[byte] = halves[0];
            halves[0] = halves[0] >> 8 | halves[1] << 56;
            halves[1] >>= 8;
        }
    }
}

// Runs `step` with the operator's type as the constant NUMBER, so that its loops have no test of the type.
#define WITH_TYPE(op, step)                                        \
    switch (op.number) {                                           \
        case F32: { enum { NUMBER = F32 }; step; } break;          \
        case F16: { enum { NUMBER = F16 }; step; } break;          \
        case BF16: { enum { NUMBER = BF16 }; step; } break;        \
        case F64: { enum { NUMBER = F64 }; step; } break;          \
        case U8: { enum { NUMBER = U8 }; step; } break;            \
        case U32: { enum { NUMBER = U32 }; step; } break;          \
        default: { enum { NUMBER = U64 }; step; } break;           \
    }

INLINE void take_in(struct Partials *partials, int is_first, struct Wide wide, struct Operator op, int number) {
    op.number = number;
    const struct Partials next = widen_all(wide, 16 / size_of(number), number);
    if (is_first) {
        *partials = next;
    } else {
        combine_all(partials->words, next.words, 16 / size_of(number), op);
    }
}

INLINE struct Wide conclude(struct Partials *partials, struct Operator op, int number) {
    op.number = number;
    if (op.reduction == AVERAGE) advance(partials->words, 0, 16 / size_of(number), AVERAGE, op);
    return narrow_all(partials->words, 16 / size_of(number), number);
}

// The partial results of 16 bytes of a 16-bit type take 32 bytes. Any other type's take 16.
INLINE struct Partials load_partials(const struct RankProgram *program, struct Block *block, struct Place place, struct Chunk chunk, u32 offset) {
    const u32 wides = is_half(program->number) ? 2 : 1;
    struct Partials partials = {{0}};
    for (u32 index = 0; index < 2; index++) {
        if (index == wides) break;
        const u32 at = wides * offset + 16 * index;
        const struct Wide wide = load_slot(address_in_slot(program, place, chunk.round - 1, at));
        add_to_sum(block, place, at, wide);
        for (int word = 0; word < 4; word++) partials.words[4 * index + word] = wide.words[word];
    }
    return partials;
}

INLINE void store_partials(const struct RankProgram *program, struct Block *block, struct Place place, struct Chunk chunk, u32 offset, struct Partials partials) {
    const u32 wides = is_half(program->number) ? 2 : 1;
    for (u32 index = 0; index < 2; index++) {
        if (index == wides) break;
        const u32 at = wides * offset + 16 * index;
        struct Wide wide;
        for (int word = 0; word < 4; word++) wide.words[word] = partials.words[4 * index + word];
        store_slot(address_in_slot(program, place, chunk.round, at), wide);
        add_to_sum(block, place, at, wide);
    }
}

// Combines 16 bytes of each of an operation's sources, in their order.
INLINE struct Partials combine_sources(const struct RankProgram *program, struct Block *block, struct Operation operation, struct Chunk chunk, u32 offset, struct Operator op) {
    const u32 end = operation.first_place + operation.sources;
    struct Partials partials = {{0}};
    if (operation.takes_partial) partials = load_partials(program, block, program->places[operation.first_place], chunk, offset);
#pragma unroll 1
    for (u32 first = operation.first_place + operation.takes_partial; first < end; first += READS_AT_ONCE) {
        struct Wide wides[READS_AT_ONCE] = {{{0}}};
#pragma unroll
        for (int index = 0; index < READS_AT_ONCE; index++) {
            if (first + index < end) wides[index] = load_place(program, program->places[first + index], chunk, offset);
        }
#pragma unroll 1
        for (u32 place = first; place < first + READS_AT_ONCE && place < end; place++) {
            add_to_sum(block, program->places[place], offset, wides[0]);
            WITH_TYPE(op, take_in(&partials, place == operation.first_place, wides[0], op, NUMBER))
            // An index that is not a constant would take the array out of registers.
            for (int index = 1; index < READS_AT_ONCE; index++) wides[index - 1] = wides[index];
        }
    }
    return partials;
}

// Takes 16 bytes from an operation's sources to all of its destinations.
INLINE void move(const struct RankProgram *program, struct Block *block, struct Operation operation, struct Chunk chunk, u32 offset) {
    const u32 first_destination = operation.first_place + operation.sources;
    struct Wide wide;
    if (operation.sources == 1 && !operation.takes_partial && !operation.gives_partial) {
        wide = load_place(program, program->places[operation.first_place], chunk, offset);
        add_to_sum(block, program->places[operation.first_place], offset, wide);
    } else {
        const struct Operator op = operator_of(program->number, program->reduction, program->ranks);
        struct Partials partials = combine_sources(program, block, operation, chunk, offset, op);
        if (operation.gives_partial) {
            store_partials(program, block, program->places[first_destination], chunk, offset, partials);
            return;
        }
        WITH_TYPE(op, wide = conclude(&partials, op, NUMBER))
    }
#pragma unroll 1
    for (u32 place = first_destination; place < first_destination + operation.destinations; place++) {
        store_place(program, program->places[place], chunk, offset, wide);
        add_to_sum(block, program->places[place], offset, wide);
    }
}

// Runs one round of the `ready` tasks' operations, and says whether any of those writes to a channel.
//
// If they take turns, one that sends begins once all before it are over. Otherwise each warp begins at another operation, so that a link is busy in both directions.
// Each operation also begins at the thread after the last one's, so that short ones run side by side.
INLINE int run_operations(const struct RankProgram *program, struct Block *block, u32 ready) {
    const u32 count = program->operation_count;
    const u32 first = program->takes_turns ? 0 : threadIdx.x / WARP * count / ((blockDim.x + WARP - 1) / WARP);
    int has_sent = 0;
#pragma unroll 1
    for (u32 step = 0; step < count; step++) {
        const u32 index = (first + step) % count;
        const struct Operation operation = program->operations[index];
        if (!(ready >> operation.task & 1)) continue;
        // Before the operation's first round the number wraps, and so is past its last chunk.
        const struct Chunk chunk = chunk_of(program, operation, block->rounds[operation.task] - operation.lag);
        if (!chunk.bytes) continue;
        // Channels come last among an operation's destinations.
        const int sends = program->places[operation.first_place + operation.sources + operation.destinations - 1].channel != NO_CHANNEL;
        if (sends && program->takes_turns) sync_block();
        has_sent |= sends;
        const u32 warps = (chunk.bytes + 16 * WARP - 1) / (16 * WARP);
        const u32 thread = (threadIdx.x + index * warps * WARP) % blockDim.x;
#pragma unroll 1
        for (u32 offset = 16 * thread; offset < chunk.bytes; offset += 16 * blockDim.x) move(program, block, operation, chunk, offset);
    }
    return has_sent;
}

// ---- Rounds

// The sum of what has passed over a link in this round.
INLINE u32 take_sum(const struct Block *block, struct LinkState *own) {
    const u32 earlier = own->earlier_sum;
    own->earlier_sum = 0;
    for (u32 index = 0; index < WARP; index++) own->earlier_sum += block->sums[own->link.channel][(index + threadIdx.x) % WARP];
    return own->earlier_sum - earlier;
}

// An acknowledgement needs no fence. It depends on the sum of every word that was read, so those reads are over.
INLINE void post(const struct RankProgram *program, struct LinkState *own, u32 sum) {
    const u64 count = ++own->count;
    if (own->link.is_outgoing) {
        const u64 flag = flag_of(program, own->link, count);
        store_64(flag, count << 32 | program->tasks[own->link.task].tag);
        store_64(flag + 8, count << 32 | sum);
    } else {
        store_32(acknowledgement_word(program, own->link), count);
    }
    store_32(count_word(program, own->link), count);
}

// Says whether the round has succeeded. If not, it has posted nothing, so no wrong byte is passed on.
INLINE int run_round(const struct RankProgram *program, struct Block *block, struct LinkState *own, u32 ready) {
    if (run_operations(program, block, ready) && !program->staged.is_staged) fence();  // the slot's bytes before the flag
    sync_block();
    const int is_served = threadIdx.x < program->link_count && ready >> own->link.task & 1;
    const int has_a_slot = is_served && has_a_slot_in(program, own->link, own->round);
    const u32 sum = has_a_slot ? take_sum(block, own) : 0;
    if (has_a_slot && !own->link.is_outgoing && sum != own->posted_sum) {
        // A peer's copy engines go on after its kernel has given up, and overwrite its slots.
        const u32 theirs = load_32(failure_word(program, own->link.peer));
        block->failure = theirs ? theirs : failure_of(program, CORRUPTED, own->link.peer);
    }
    for (u32 task = threadIdx.x; task < program->task_count; task += blockDim.x) block->rounds[task] += ready >> task & 1;
    sync_block();
    const u32 failure = block->failure;
    sync_block();
    if (failure) return 0;
    if (has_a_slot && own->link.is_outgoing && program->staged.is_staged) {
        store_32(staged_sum_word(program, own->link), sum);
    } else if (has_a_slot) {
        post(program, own, sum);
    }
    if (is_served) {
        own->round++;
        own->is_waiting = has_a_slot_in(program, own->link, own->round);
    }
    return 1;
}

INLINE u32 unfinished_tasks(const struct RankProgram *program, const struct Block *block) {
    u32 unfinished = 0;
    for (u32 index = 0; index < program->task_count; index++) {
        const struct Task task = program->tasks[index];
        unfinished |= (u32)(stripe_of(program) < task.blocks && block->rounds[index] < task.last_lag + task.chunks) << index;
    }
    return unfinished;
}

// Marks the failure, and then fills this block's share of every output with ones, which as a float is a NaN.
INLINE void give_up(const struct RankProgram *program, u32 failure) {
    if (threadIdx.x == 0) {
        // The first failure stays, since any later one may be its consequence.
        const u32 earlier = load_32(program->state);
        if (earlier) failure = earlier;
        store_32(program->state, failure);
        store_32(failure_word(program, program->rank), failure);
        store_64(give_ups_word(program), load_64(give_ups_word(program)) + 1);
    }
    if (program->staged.is_staged && !program->staged.is_last) return;
    const struct Wide ones = {{~0u, ~0u, ~0u, ~0u}};
    for (u32 index = 0; index < program->operation_count; index++) {
        const struct Operation operation = program->operations[index];
        const struct Place output = program->places[operation.first_place + operation.sources];
        for (u32 number = 0; output.channel == NO_CHANNEL && number < program->tasks[operation.task].chunks; number++) {
            const struct Chunk chunk = chunk_of(program, operation, number);
#pragma unroll 1
            for (u32 offset = 16 * threadIdx.x; offset < chunk.bytes; offset += 16 * blockDim.x) store_place(program, output, chunk, offset, ones);
        }
    }
}

INLINE u32 first_round(const struct RankProgram *program, u32 task) {
    return program->staged.is_staged ? program->staged.round : program->tasks[task].first_lag;
}

// Several messages of one launch may pass between the same two ranks. Each counts on from those before it, and so waits for them.
INLINE u32 slots_of_earlier_tasks(const struct RankProgram *program, struct Link link) {
    u32 slots = 0;
#pragma unroll 1
    for (u32 index = 0; program->links[index].task < link.task; index++) {
        const struct Link earlier = program->links[index];
        const struct Task task = program->tasks[earlier.task];
        if (count_word(program, earlier) == count_word(program, link) && stripe_of(program) < task.blocks) slots += earlier.last_lag - earlier.first_lag + task.chunks;
    }
    return slots;
}

INLINE struct LinkState serve_link(const struct RankProgram *program, const struct Block *block, struct Link link) {
    struct LinkState own = {link, load_32(count_word(program, link)) + slots_of_earlier_tasks(program, link), first_round(program, link.task)};
    if (program->staged.posts_earlier && link.is_outgoing && has_a_slot_in(program, link, own.round - 1) && !block->failure) {
        fence();  // the copy engines' bytes before the flag
        post(program, &own, load_32(staged_sum_word(program, link)));
    }
    own.is_waiting = has_a_slot_in(program, link, own.round);
    return own;
}

// A block has at least as many threads as the program has links. A staged launch has one task, and no watch list.
INLINE void run_block(const struct RankProgram *program, struct Block *block) {
    if (threadIdx.x == 0) {
        const u32 failure = load_32(program->state), looks_again = load_32(looks_again_word(program));
        block->failure = failure;
        block->looks = program->is_first_look || looks_again;
    }
    for (u32 task = threadIdx.x; task < program->task_count; task += blockDim.x) {
        block->rounds[task] = first_round(program, task);
        block->blocked_at[task] = 0;
    }
    for (u32 index = threadIdx.x; index < program->channel_count * WARP; index += blockDim.x) block->sums[index / WARP][index % WARP] = 0;
    sync_block();
    if (block->looks && has_a_bad_input(program)) block->failure = failure_of(program, BAD_INPUT, program->rank);
    struct LinkState own = {{0}};
    if (threadIdx.x < program->link_count) own = serve_link(program, block, program->links[threadIdx.x]);
    sync_block();
    const int is_staged = program->staged.is_staged;
    u32 poll = 0;
    for (u32 unfinished = is_staged ? 1 : unfinished_tasks(program, block); unfinished; unfinished = is_staged ? 0 : unfinished_tasks(program, block)) {
        const u32 ready = wait_for_tasks(program, block, &own, unfinished, &poll);
        if (!ready || ((!is_staged || program->staged.runs) && !run_round(program, block, &own, ready))) {
            give_up(program, block->failure);
            return;
        }
    }
}

#ifdef __cplusplus
extern "C" __global__ void __launch_bounds__(512, 1) gpuferry_rank(const struct RankProgram program) {
    __shared__ struct Block block;
    run_block(&program, &block);
}
#endif
