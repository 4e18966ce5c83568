// Combines up to 16 inputs, element by element and in their order. As it goes, it sums those that have come from
// other GPUs, and a result that will go to them.
//
// After a change, run `python3 kernels/build_ptx.py` and commit reduce.ptx.
// src/driver/kernel_arguments.rs has the same constant and struct.

#include "arithmetic.cuh"
#include "checksum.cuh"

#define MOST_INPUTS 16

struct Summed {
    u64 row;
    u64 peers;
    u64 position;
};

struct ReduceArguments {
    u64 dst;
    u64 bytes;
    u32 number;
    u32 reduction;
    u64 count;
    u64 srcs[MOST_INPUTS];
    // For each input, and then for the result.
    struct Summed summed[MOST_INPUTS + 1];
};

// An address that is not aligned for one wide access takes several narrow ones. Every thread of a launch
// goes the same way.
INLINE struct Wide load(u64 address, int elements, int size) {
    if (elements > 1 && address % 16 == 0) return *(const struct Wide *)address;
    struct Wide wide = {{0}};
    for (int index = 0; index < elements; index++) {
        if (size == 1) set(wide.words, index, 1, ((const u8 *)address)[index]);
        if (size == 2) set(wide.words, index, 2, ((const u16 *)address)[index]);
        if (size == 4) set(wide.words, index, 4, ((const u32 *)address)[index]);
        if (size == 8) set_long(wide.words, index, ((const u64 *)address)[index]);
    }
    return wide;
}

INLINE void store(u64 address, struct Wide wide, int elements, int size) {
    if (elements > 1 && address % 16 == 0) {
        *(struct Wide *)address = wide;
        return;
    }
    for (int index = 0; index < elements; index++) {
        if (size == 1) ((u8 *)address)[index] = get(wide.words, index, 1);
        if (size == 2) ((u16 *)address)[index] = get(wide.words, index, 2);
        if (size == 4) ((u32 *)address)[index] = get(wide.words, index, 4);
        if (size == 8) ((u64 *)address)[index] = get_long(wide.words, index);
    }
}

// `index` is an input's, or MOST_INPUTS for the result. Bytes past the elements are zero.
INLINE struct Wide add_to_sum(const struct ReduceArguments *arguments, u64 *sums, u32 index, u64 offset, struct Wide wide) {
    if (arguments->summed[index].peers) sums[index] += checksum_of_wide(wide, arguments->summed[index].position + offset);
    return wide;
}

// Reduces one element, or as many as fill 16 bytes.
INLINE void reduce(const struct ReduceArguments *arguments, u64 *sums, u64 offset, int elements, struct Operator op) {
    const int size = size_of(op.number);
    struct Partials partials = widen_all(add_to_sum(arguments, sums, 0, offset, load(arguments->srcs[0] + offset, elements, size)), elements, op.number);
    // Unrolled, this loop makes code that the driver takes seconds to compile.
#pragma unroll 1
    for (u32 input = 1; input < op.count; input++) {
        const struct Wide next = add_to_sum(arguments, sums, input, offset, load(arguments->srcs[input] + offset, elements, size));
        const struct Partials widened = widen_all(next, elements, op.number);
        combine_all(partials.words, widened.words, elements, op);
    }
    if (op.reduction == AVERAGE) advance(partials.words, 0, elements, AVERAGE, op);
    struct Wide result = narrow_all(partials.words, elements, op.number);
    if (elements == 1) {
        const struct Wide element = {{size < 4 ? field(result.words[0], 0, size) : result.words[0], size == 8 ? result.words[1] : 0}};
        result = element;
    }
    store(arguments->dst + offset, add_to_sum(arguments, sums, MOST_INPUTS, offset, result), elements, size);
}

INLINE u64 this_thread(void) { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }

// Reduces all that fills a Wide. `number` is the operator's, as a constant, so that the loops have no test of the type.
INLINE void reduce_wide(const struct ReduceArguments *arguments, u64 *sums, struct Operator op, int number) {
    const u64 threads = (u64)gridDim.x * blockDim.x;
    op.number = number;
    for (u64 offset = this_thread() * 16; offset + 16 <= arguments->bytes; offset += threads * 16) {
        reduce(arguments, sums, offset, 16 / size_of(number), op);
    }
}

// Each byte is read and written by one thread, so the destination may be one of the inputs.
KERNEL gpuferry_reduce(const struct ReduceArguments arguments) {
    const struct Operator op = operator_of(arguments.number, arguments.reduction, arguments.count);
    u64 sums[MOST_INPUTS + 1] = {0};
    // Under 16 bytes are left over, and a block has more threads than that. So all types share this code.
    const u64 left_over = arguments.bytes / 16 * 16 + this_thread() * size_of(op.number);
    if (left_over < arguments.bytes) reduce(&arguments, sums, left_over, 1, op);
    switch (op.number) {
        case F32: reduce_wide(&arguments, sums, op, F32); break;
        case F16: reduce_wide(&arguments, sums, op, F16); break;
        case BF16: reduce_wide(&arguments, sums, op, BF16); break;
        case F64: reduce_wide(&arguments, sums, op, F64); break;
        case U8: reduce_wide(&arguments, sums, op, U8); break;
        case U32: reduce_wide(&arguments, sums, op, U32); break;
        case U64: reduce_wide(&arguments, sums, op, U64); break;
    }
#pragma unroll 1
    for (u32 index = 0; index <= MOST_INPUTS; index++) {
        if (arguments.summed[index].peers) add_to_tallies(arguments.summed[index].row, arguments.summed[index].peers, sums[index]);
    }
}
