// Copies scattered bytes: equal blocks, a list of pieces, or a strided view.
//
// After a change, run `python3 kernels/build_ptx.py` and commit copy.ptx. The tests also compile
// this file as C and run it on the CPU, so it keeps to what C and CUDA have in common.
//
// src/driver/kernel_arguments.rs has the same constants and structs.

#define MOVES_A_LAUNCH 504
#define PIECES_A_LAUNCH 200
#define DIMENSIONS 4
#define SEGMENT_BYTES 2048

#ifdef __cplusplus
#define KERNEL extern "C" __global__ void
#else
#define KERNEL void
#define __device__
#endif

typedef unsigned long long u64;

struct __attribute__((aligned(16))) Wide {
    u64 low, high;
};

#define COPY_AS(Unit)                                               \
    for (u64 i = thread; i < bytes / sizeof(Unit); i += threads) {  \
        ((Unit *)dst)[i] = ((const Unit *)src)[i];                  \
    }

// One thread's share of a contiguous copy, in the widest unit to which both ends and the length
// are aligned.
static __device__ void copy_share(u64 dst, u64 src, u64 bytes, u64 thread, u64 threads) {
    const u64 alignment = src | dst | bytes;
    if (alignment % sizeof(struct Wide) == 0) {
        COPY_AS(struct Wide)
    } else if (alignment % sizeof(unsigned int) == 0) {
        COPY_AS(unsigned int)
    } else if (alignment % sizeof(unsigned short) == 0) {
        COPY_AS(unsigned short)
    } else {
        COPY_AS(unsigned char)
    }
}

struct BlockArguments {
    u64 dst;
    u64 src;
    u64 block_bytes;
    u64 count;
    unsigned int moves[MOVES_A_LAUNCH][2];
};

// One thread block for each block.
KERNEL gpuferry_copy_blocks(const struct BlockArguments arguments) {
    const u64 bytes = arguments.block_bytes;
    const u64 src = arguments.src + arguments.moves[blockIdx.x][0] * bytes;
    const u64 dst = arguments.dst + arguments.moves[blockIdx.x][1] * bytes;
    copy_share(dst, src, bytes, threadIdx.x, blockDim.x);
}

struct PieceArguments {
    u64 count;
    u64 dsts[PIECES_A_LAUNCH];
    u64 srcs[PIECES_A_LAUNCH];
    unsigned int sizes[PIECES_A_LAUNCH];
};

// One thread block for each piece.
KERNEL gpuferry_copy_pieces(const struct PieceArguments arguments) {
    const unsigned int piece = blockIdx.x;
    copy_share(arguments.dsts[piece], arguments.srcs[piece], arguments.sizes[piece], threadIdx.x, blockDim.x);
}

struct StridedArguments {
    u64 dst;
    u64 src;
    u64 start;
    u64 end;
    u64 run_bytes;
    u64 counts[DIMENSIONS];
    long long dst_strides[DIMENSIONS];
    long long src_strides[DIMENSIONS];
    u64 threads_a_segment;
};

// Each run is cut into segments, which a few neighbouring threads copy together. So the divisions
// that find an address are made once for a segment, and not for every element.
KERNEL gpuferry_copy_strided(const struct StridedArguments arguments) {
    const u64 run_bytes = arguments.run_bytes;
    const u64 segments_a_run = (run_bytes + SEGMENT_BYTES - 1) / SEGMENT_BYTES;
    const u64 first = arguments.start / run_bytes * segments_a_run + arguments.start % run_bytes / SEGMENT_BYTES;
    const u64 threads = arguments.threads_a_segment;
    const u64 thread = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    const u64 segments_at_once = (u64)gridDim.x * blockDim.x / threads;

    for (u64 segment = first + thread / threads;; segment += segments_at_once) {
        u64 run = segment / segments_a_run;
        const u64 run_start = run * run_bytes;
        u64 start = run_start + segment % segments_a_run * SEGMENT_BYTES;
        if (start >= arguments.end) return;
        u64 end = start + SEGMENT_BYTES;
        if (end > run_start + run_bytes) end = run_start + run_bytes;
        if (end > arguments.end) end = arguments.end;
        if (start < arguments.start) start = arguments.start;

        u64 dst = arguments.dst + (start - run_start);
        u64 src = arguments.src + (start - run_start);
        for (int dimension = 0; dimension < DIMENSIONS && run > 0; dimension++) {
            const u64 index = run % arguments.counts[dimension];
            dst += index * arguments.dst_strides[dimension];
            src += index * arguments.src_strides[dimension];
            run /= arguments.counts[dimension];
        }
        copy_share(dst, src, end - start, thread % threads, threads);
    }
}
