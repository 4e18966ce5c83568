// Copies equal blocks between scattered places: one thread block for each.
//
// After a change, run `python3 kernels/build_ptx.py` and commit copy_blocks.ptx. The tests also
// compile this file as C and run it on the CPU, so it keeps to what C and CUDA have in common.

#define MOVES_A_LAUNCH 504

typedef unsigned long long u64;

// `KernelArguments` in src/driver/kernel_arguments.rs has the same layout.
struct Arguments {
    u64 dst;
    u64 src;
    u64 block_bytes;
    u64 count;
    unsigned int moves[MOVES_A_LAUNCH][2];
};

struct __attribute__((aligned(16))) Wide {
    u64 low, high;
};

#define COPY_AS(Unit)                                                       \
    for (u64 i = threadIdx.x; i < bytes / sizeof(Unit); i += blockDim.x) {  \
        ((Unit *)dst)[i] = ((const Unit *)src)[i];                          \
    }

#ifdef __cplusplus
extern "C"
#endif
__global__ void gpuferry_copy_blocks(const struct Arguments arguments) {
    const u64 bytes = arguments.block_bytes;
    const u64 src = arguments.src + arguments.moves[blockIdx.x][0] * bytes;
    const u64 dst = arguments.dst + arguments.moves[blockIdx.x][1] * bytes;

    // The widest unit to which both ends and the length are aligned.
    const u64 alignment = src | dst | bytes;
    if (alignment % sizeof(struct Wide) == 0) {
        COPY_AS(struct Wide)
    } else if (alignment % sizeof(unsigned int) == 0) {
        COPY_AS(unsigned int)
    } else {
        COPY_AS(unsigned char)
    }
}
