// The checksum of bytes that cross between GPUs. src/checksum.rs gives the same values, and says why it is enough.
//
// Every byte has a *position*. Four bytes make a word, which is multiplied by a weight that its position gives, and the
// checksum is the sum of those products. So it does not depend on how the bytes are cut up, or on their addresses.

#ifdef __cplusplus
#define WARP 32
#define MOST_WARPS 32

// All threads of a block call this. The first gets the sum of their values.
INLINE u64 sum_in_block(u64 value) {
    __shared__ u64 of_warps[MOST_WARPS];
    for (int distance = WARP / 2; distance > 0; distance /= 2) value += __shfl_down_sync(~0u, value, distance);
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    for (u32 warp = 1; threadIdx.x == 0 && warp < blockDim.x / WARP; warp++) value += of_warps[warp];
    __syncthreads();
    return value;
}

INLINE u32 place_in_block(void) { return threadIdx.x; }
INLINE void add_atomically(u64 *word, u64 value) { atomicAdd(word, value); }
#else
// In C the threads run one after another, so each acts as a block by itself.
INLINE u64 sum_in_block(u64 value) { return value; }
INLINE u32 place_in_block(void) { return 0; }
INLINE void add_atomically(u64 *word, u64 value) { *word += value; }
#endif

INLINE u64 weight_of(u32 word_index) {
    u32 mixed = word_index * 0x9e3779b1;
    mixed = (mixed ^ mixed >> 15) * 0x85ebca6b;
    return (mixed ^ mixed >> 16) | 1;
}

INLINE u64 checksum_of_byte(u8 byte, u64 position) { return ((u32)byte << 8 * (position % 4)) * weight_of(position / 4); }

INLINE u64 checksum_of_wide(struct Wide wide, u64 position) {
    const u32 first = position / 4, shift = 8 * (position % 4);
    u64 sum = 0, carried = 0;
    for (u32 word = 0; word < 4; word++) {
        const u64 shifted = (u64)wide.words[word] << shift | carried;
        sum += (u32)shifted * weight_of(first + word);
        carried = shifted >> 32;
    }
    return shift ? sum + (u32)carried * weight_of(first + 4) : sum;
}

// A *tally* is the checksum so far of what this GPU has sent to one peer, or received from it. `peers` has a bit for each of
// the tallies at `row` to which the block's `sum`s are to be added. All threads of the block call this.
INLINE void add_to_tallies(u64 row, u64 peers, u64 sum) {
    sum = sum_in_block(sum);
    for (u64 *tally = (u64 *)row; place_in_block() == 0 && peers; peers >>= 1, tally++) {
        if (peers & 1) add_atomically(tally, sum);
    }
}
