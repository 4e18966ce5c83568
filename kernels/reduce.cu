// Combines up to 16 inputs, element by element and in their order. src/reduce gives the same bits.
//
// After a change, run `python3 kernels/build_ptx.py` and commit reduce.ptx. The tests also compile
// this file as C and run it on the CPU, so it keeps to what C and CUDA have in common.
//
// src/driver/kernel_arguments.rs has the same constant and struct.

#define MOST_INPUTS 16

enum Number { F32, F16, BF16, I32 };
enum Reduction { SUM, MIN, MAX };

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#ifdef __cplusplus
#define KERNEL extern "C" __global__ void
#define INLINE static __device__ __forceinline__

INLINE float as_float(u32 bits) { return __uint_as_float(bits); }
INLINE u32 as_bits(float value) { return __float_as_uint(value); }

INLINE float from_f16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE u16 to_f16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#else
// The test's harness supplies the four conversions above.
#define KERNEL void
#define INLINE static inline
#endif

struct ReduceArguments {
    u64 dst;
    u64 bytes;
    u32 number;
    u32 reduction;
    u64 count;
    u64 srcs[MOST_INPUTS];
};

struct __attribute__((aligned(16))) Wide {
    u32 words[4];
};

// A partial result is the bits of an f32, or for I32 the integer.
INLINE u32 widen(u32 element, int number) {
    if (number == F16) return as_bits(from_f16(element));
    if (number == BF16) return element << 16;
    return element;
}

// Rounds to nearest even. Every NaN becomes the one with all bits set but the sign.
INLINE u32 narrow(u32 partial, int number) {
    if (number == I32) return partial;
    const int is_nan = (partial & 0x7fffffff) > 0x7f800000;
    if (number == F32) return is_nan ? 0x7fffffff : partial;
    if (is_nan) return 0x7fff;
    if (number == F16) return to_f16(as_float(partial));
    return (partial + 0x7fff + (partial >> 16 & 1)) >> 16;
}

INLINE u32 least(u32 a, u32 b) {
    if (as_float(a) < as_float(b)) return a;
    if (as_float(b) < as_float(a)) return b;
    // They are equal, or one is a NaN. This keeps a zero's minus sign, and a NaN a NaN.
    return a | b;
}

INLINE u32 combine(u32 a, u32 b, int number, int reduction) {
    const u32 sign = 0x80000000;
    if (number == I32) {
        if (reduction == SUM) return a + b;
        return ((int)a < (int)b) == (reduction == MIN) ? a : b;
    }
    if (reduction == SUM) return as_bits(as_float(a) + as_float(b));
    return reduction == MIN ? least(a, b) : least(a ^ sign, b ^ sign) ^ sign;
}

INLINE int is_half(int number) { return number == F16 || number == BF16; }

INLINE u32 element_of(const struct Wide *wide, int index, int number) {
    return is_half(number) ? wide->words[index / 2] >> index % 2 * 16 & 0xffff : wide->words[index];
}

// An address that is not aligned for one wide access takes several narrow ones. Every thread of a launch
// goes the same way.
INLINE struct Wide load(u64 address, int number) {
    if (address % 16 == 0) return *(const struct Wide *)address;
    struct Wide wide;
    const u16 *halves = (const u16 *)address;
    for (int word = 0; word < 4; word++) {
        wide.words[word] = is_half(number) ? halves[2 * word] | (u32)halves[2 * word + 1] << 16 : ((const u32 *)address)[word];
    }
    return wide;
}

INLINE void store(u64 address, struct Wide wide, int number) {
    if (address % 16 == 0) {
        *(struct Wide *)address = wide;
        return;
    }
    for (int index = 0; index < (is_half(number) ? 8 : 4); index++) {
        if (is_half(number)) {
            ((u16 *)address)[index] = element_of(&wide, index, number);
        } else {
            ((u32 *)address)[index] = wide.words[index];
        }
    }
}

INLINE void reduce_16_bytes(const struct ReduceArguments *arguments, u64 offset, int number, int reduction) {
    const int elements = is_half(number) ? 8 : 4;
    u32 partials[8];
    struct Wide wide = load(arguments->srcs[0] + offset, number);
    for (int index = 0; index < elements; index++) {
        partials[index] = widen(element_of(&wide, index, number), number);
    }
    // Unrolled, these loops make code that the driver takes seconds to compile.
#pragma unroll 1
    for (int input = 1; input < arguments->count; input++) {
        wide = load(arguments->srcs[input] + offset, number);
        for (int index = 0; index < elements; index++) {
            const u32 next = widen(element_of(&wide, index, number), number);
            partials[index] = combine(partials[index], next, number, reduction);
        }
    }
    for (int word = 0; word < 4; word++) {
        wide.words[word] = is_half(number)
                               ? narrow(partials[2 * word], number) | narrow(partials[2 * word + 1], number) << 16
                               : narrow(partials[word], number);
    }
    store(arguments->dst + offset, wide, number);
}

INLINE void reduce_one_element(const struct ReduceArguments *arguments, u64 offset, int number, int reduction) {
    u32 partial = 0;
#pragma unroll 1
    for (int input = 0; input < arguments->count; input++) {
        const u64 src = arguments->srcs[input] + offset;
        const u32 next = widen(is_half(number) ? *(const u16 *)src : *(const u32 *)src, number);
        partial = input == 0 ? next : combine(partial, next, number, reduction);
    }
    if (is_half(number)) {
        *(u16 *)(arguments->dst + offset) = narrow(partial, number);
    } else {
        *(u32 *)(arguments->dst + offset) = narrow(partial, number);
    }
}

// Each byte is read and written by one thread, so the destination may be one of the inputs.
INLINE void reduce(const struct ReduceArguments *arguments, int number) {
    const int reduction = arguments->reduction;
    const u64 thread = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    const u64 threads = (u64)gridDim.x * blockDim.x;
    const u64 wide_bytes = arguments->bytes / 16 * 16;
    for (u64 offset = thread * 16; offset < wide_bytes; offset += threads * 16) {
        if (reduction == SUM) {
            reduce_16_bytes(arguments, offset, number, SUM);
        } else {
            reduce_16_bytes(arguments, offset, number, reduction == MIN ? MIN : MAX);
        }
    }
    const u64 size = is_half(number) ? 2 : 4;
    for (u64 offset = wide_bytes + thread * size; offset < arguments->bytes; offset += threads * size) {
        reduce_one_element(arguments, offset, number, reduction);
    }
}

// Each type gets its own copy of the code, with no test of the type inside the loops.
KERNEL gpuferry_reduce(const struct ReduceArguments arguments) {
    switch (arguments.number) {
        case F32: reduce(&arguments, F32); break;
        case F16: reduce(&arguments, F16); break;
        case BF16: reduce(&arguments, BF16); break;
        case I32: reduce(&arguments, I32); break;
    }
}
