// Sums bytes that a GPU sends or has received, compares all GPUs' sums, and spoils the destinations if those differ.
//
// After a change, run `python3 kernels/build_ptx.py` and commit checksum.ptx.
// src/driver/checksum_arguments.rs has the same constants and structs, and says what each field means.
//
// Every block first sums its share of an area. The last block to finish then takes the launch's steps.

#include "arithmetic.cuh"
#include "checksum.cuh"

#define ARGUMENT_WORDS 1008
#define LISTED 255
#define NO_LINK 0xffffffff
#define MOST_ATTEMPTS 8

enum Purpose { SENT, RECEIVED, SPOILED };
enum Step { PUBLISH = 1, COMPARE = 2, REPORT = 4, SPOIL = 8, INSIST = 16 };
// The words of a GPU's tallies, and of the ledger in host memory.
enum { FINISHED_BLOCKS, IS_BAD, FIRST_TALLY };
enum { COMPARISONS, FIRST_BAD, LAST_BAD, BAD_LINK, FIRST_ROW };

struct Area {
    u64 address;
    u64 position;
    u64 run_bytes;
    u64 start;
    u64 end;
    u64 peers;
    u16 first_block;
    u16 first_word;
    u8 dimensions;
    u8 purpose;
    u8 segment_shift;
    u8 thread_shift;
};

struct ChecksumArguments {
    u64 tallies;
    u64 ledger;
    u64 alarm;
    u64 failure_count;
    u16 area_count;
    u16 summing_blocks;
    u8 member;
    u8 members;
    u8 steps;
    u8 unused;
    union {
        struct Area areas[ARGUMENT_WORDS * 4 / sizeof(struct Area)];
        u32 words[ARGUMENT_WORDS];
    };
};

#ifdef __cplusplus
INLINE u32 block_size(void) { return blockDim.x; }
INLINE void trap(void) { __trap(); }

INLINE void store_and_fence(volatile u64 *word, u64 value) {
    *word = value;
    __threadfence_system();
}

// The block's first thread has made all of its additions to the tallies.
INLINE int is_last_block(u64 *finished) {
    if (gridDim.x == 1) return __syncthreads_or(1);
    if (threadIdx.x == 0) __threadfence();
    return __syncthreads_or(threadIdx.x == 0 && atomicAdd(finished, 1) + 1 == gridDim.x);
}

INLINE u32 least_in_block(u32 value) {
    __shared__ u32 least;
    if (threadIdx.x == 0) least = NO_LINK;
    __syncthreads();
    if (value != NO_LINK) atomicMin(&least, value);
    __syncthreads();
    return least;
}
#else
// The test's harness supplies `trap` and `store_and_fence`.
INLINE u32 block_size(void) { return 1; }
INLINE int is_last_block(u64 *finished) { return ++*finished == (u64)gridDim.x * blockDim.x; }
INLINE u32 least_in_block(u32 value) { return value; }
#endif

INLINE u64 long_at(const struct ChecksumArguments *arguments, u32 word) { return arguments->words[word] | (u64)arguments->words[word + 1] << 32; }

INLINE u64 address_of_run(const struct ChecksumArguments *arguments, struct Area area, u64 run) {
    if (area.dimensions == LISTED) return area.address + arguments->words[area.first_word + run] * area.run_bytes;
    u64 address = area.address;
    for (u32 dimension = 0; dimension < area.dimensions && run > 0; dimension++) {
        const u64 count = long_at(arguments, area.first_word + 4 * dimension);
        address += run % count * long_at(arguments, area.first_word + 4 * dimension + 2);
        run /= count;
    }
    return address;
}

// One thread's share of some contiguous bytes. Only those before the first aligned 16, and after the last, go one by one.
INLINE u64 visit_share(u64 address, u64 position, u32 bytes, u32 thread, u32 threads, int spoils) {
    const u32 unaligned = -address % 16, head = unaligned < bytes ? unaligned : bytes, wides = (bytes - head) / 16;
    const struct Wide ones = {{~0u, ~0u, ~0u, ~0u}};
    u64 sum = 0;
#pragma unroll 4
    for (u32 index = thread; index < wides; index += threads) {
        struct Wide *wide = (struct Wide *)(address + head) + index;
        if (spoils) *wide = ones;
        if (!spoils) sum += checksum_of_wide(*wide, position + head + 16 * index);
    }
#pragma unroll 1
    for (u32 index = thread; index < bytes - 16 * wides; index += threads) {
        const u32 offset = index < head ? index : index + 16 * wides;
        if (spoils) ((u8 *)address)[offset] = 0xff;
        if (!spoils) sum += checksum_of_byte(((const u8 *)address)[offset], position + offset);
    }
    return sum;
}

// Each run is cut into segments, which neighbouring threads take together. So the divisions that find an address are made
// once for a segment.
INLINE u64 visit_area(const struct ChecksumArguments *arguments, struct Area area, u32 thread, u32 threads, int spoils) {
    const u32 together = threads >> area.thread_shift ? 1 << area.thread_shift : threads;
    const u64 segments_a_run = ((area.run_bytes - 1) >> area.segment_shift) + 1;
    const u64 first = area.start / area.run_bytes * segments_a_run + (area.start % area.run_bytes >> area.segment_shift);
    u64 sum = 0;
    for (u64 segment = first + thread / together;; segment += threads / together) {
        const u64 run = segment / segments_a_run, run_start = run * area.run_bytes;
        u64 start = run_start + ((segment - run * segments_a_run) << area.segment_shift);
        if (start >= area.end) return sum;
        u64 end = start + (1 << area.segment_shift);
        if (end > run_start + area.run_bytes) end = run_start + area.run_bytes;
        if (end > area.end) end = area.end;
        if (start < area.start) start = area.start;
        const u64 address = address_of_run(arguments, area, run) + (start - run_start);
        sum += visit_share(address, area.position + start, end - start, thread % together, together, spoils);
    }
}

// The areas that are summed come first, and each has the blocks up to the next one's first.
INLINE void sum_share(const struct ChecksumArguments *arguments) {
    u32 next = 1;
    while (next < arguments->area_count && arguments->areas[next].first_block <= blockIdx.x) next++;
    const struct Area area = arguments->areas[next - 1];
    const u32 blocks = (next < arguments->area_count ? arguments->areas[next].first_block : arguments->summing_blocks) - area.first_block;
    const u64 sum = visit_area(arguments, area, (blockIdx.x - area.first_block) * blockDim.x + threadIdx.x, blocks * blockDim.x, 0);
    add_to_tallies(arguments->tallies + 8 * (FIRST_TALLY + area.purpose * arguments->members), area.peers, sum);
}

// A launch that publishes this GPU's tallies does not wait to read them back from the host.
INLINE u64 tally_of(const struct ChecksumArguments *arguments, u32 member, u32 purpose, u32 peer) {
    const int is_here = arguments->steps & PUBLISH && member == arguments->member;
    const u64 row = is_here ? arguments->tallies + 8 * FIRST_TALLY : arguments->ledger + 8 * (FIRST_ROW + 2 * arguments->members * member);
    return ((const volatile u64 *)row)[purpose * arguments->members + peer];
}

// A link's number is its sender's times the count of members, plus its receiver's.
INLINE u32 find_bad_link(const struct ChecksumArguments *arguments) {
    const u32 members = arguments->members;
    u32 bad = NO_LINK;
    for (u32 link = place_in_block(); link < members * members && bad == NO_LINK; link += block_size()) {
        const u32 from = link / members, to = link % members;
        if (tally_of(arguments, from, SENT, to) != tally_of(arguments, to, RECEIVED, from)) bad = link;
    }
    return least_in_block(bad);
}

// Says whether a word has reached the host. A read cannot overtake the write before it.
INLINE int deliver(volatile u64 *word, u64 value) {
#pragma unroll 1
    for (int attempt = 0; attempt < MOST_ATTEMPTS; attempt++) {
        store_and_fence(word, value);
        if (*word == value) return 1;
    }
    return 0;
}

// The host reads these words in the opposite order.
INLINE void report(const struct ChecksumArguments *arguments, u64 number, u32 bad_link) {
    volatile u64 *ledger = (volatile u64 *)arguments->ledger;
    if (bad_link == NO_LINK) {
        ledger[COMPARISONS] = number;
        return;
    }
    volatile u64 *count = (volatile u64 *)arguments->failure_count;
    const int has_arrived = deliver((volatile u64 *)arguments->alarm, 1) && deliver(ledger + BAD_LINK, bad_link) &&
                            (ledger[FIRST_BAD] || deliver(ledger + FIRST_BAD, number)) && deliver(ledger + LAST_BAD, number) &&
                            (!count || deliver(count, *count + 1)) && deliver(ledger + COMPARISONS, number);
    if (!has_arrived && arguments->steps & INSIST) trap();
}

INLINE void take_steps(const struct ChecksumArguments *arguments) {
    volatile u64 *own = (volatile u64 *)arguments->tallies, *ledger = (volatile u64 *)arguments->ledger;
    const u32 steps = arguments->steps, row_words = 2 * arguments->members, thread = place_in_block();
    const int reports = steps & REPORT && thread == 0;
    const u64 comparisons = reports ? ledger[COMPARISONS] : 0;
    const u32 bad_link = steps & COMPARE ? find_bad_link(arguments) : NO_LINK;
    const int is_bad = steps & COMPARE ? bad_link != NO_LINK : steps & SPOIL && own[IS_BAD];
    // The tallies are left at zero, for the next job or the graph's next launch.
    for (u32 index = thread; steps & PUBLISH && index < row_words; index += block_size()) {
        ledger[FIRST_ROW + row_words * arguments->member + index] = own[FIRST_TALLY + index];
        own[FIRST_TALLY + index] = 0;
    }
    if (thread == 0) own[FINISHED_BLOCKS] = 0;
    if (thread == 0 && steps & COMPARE) own[IS_BAD] = is_bad;
    for (u32 index = 0; is_bad && index < arguments->area_count; index++) {
        if (arguments->areas[index].purpose == SPOILED) visit_area(arguments, arguments->areas[index], thread, block_size(), 1);
    }
    if (reports) report(arguments, comparisons + 1, bad_link);
}

KERNEL gpuferry_checksum(const struct ChecksumArguments arguments) {
    if (blockIdx.x < arguments.summing_blocks) sum_share(&arguments);
    if (arguments.steps && is_last_block((u64 *)arguments.tallies + FINISHED_BLOCKS)) take_steps(&arguments);
}
