// The arithmetic of a reduction, on 16 bytes at a time. src/reduce gives the same bits.
//
// The tests also compile the kernels as C and run them on the CPU, so they keep to what C and CUDA have in common.

enum Number { F32, F16, BF16, I32, F64, I8, U8, U32, I64, U64 };
enum Reduction { SUM, MIN, MAX, AVERAGE, PRODUCT };

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#ifdef __cplusplus
#define KERNEL extern "C" __global__ void
#define INLINE static __device__ __forceinline__

INLINE float as_float(u32 bits) { return __uint_as_float(bits); }
INLINE u32 as_bits(float value) { return __float_as_uint(value); }
INLINE double as_double(u64 bits) { return __longlong_as_double(bits); }
INLINE u64 as_long_bits(double value) { return __double_as_longlong(value); }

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
// The test's harness supplies the conversions above.
#define KERNEL void
#define INLINE static inline
#endif

struct __attribute__((aligned(16))) Wide {
    u32 words[4];
};

// The partial results of a Wide. Each has its element's bits, except that a 16-bit float has those of an f32.
struct Partials {
    u32 words[8];
};

struct Operator {
    // A signed integer has the number of the unsigned one, so that both run the same code.
    int number;
    int is_signed_integer;
    int reduction;
    u32 count;
};

INLINE int is_half(int number) { return number == F16 || number == BF16; }
INLINE int is_single(int number) { return number == F32 || is_half(number); }
INLINE int size_of(int number) { return number == U8 ? 1 : is_half(number) ? 2 : number == F64 || number == U64 ? 8 : 4; }
INLINE int partial_size(int number) { return is_half(number) ? 4 : size_of(number); }

INLINE u32 widen(u32 element, int number) {
    if (number == F16) return as_bits(from_f16(element));
    if (number == BF16) return element << 16;
    return element;
}

// Rounds to nearest even. Every NaN becomes the one with all bits set but the sign.
INLINE u32 narrow(u32 partial, int number) {
    const int is_nan = (partial & 0x7fffffff) > 0x7f800000;
    if (number == F32) return is_nan ? 0x7fffffff : partial;
    const u32 rounded = number == F16 ? to_f16(as_float(partial)) : (partial + 0x7fff + (partial >> 16 & 1)) >> 16;
    return is_nan ? 0x7fff : rounded;
}

INLINE u64 narrow_long(u64 partial) { return as_double(partial) != as_double(partial) ? 0x7fffffffffffffff : partial; }

// Defines the arithmetic of the partial results that `Bits` holds. Doing it all in 64 bits would cost
// a thread more registers. `step` is SUM, PRODUCT, or MIN for both a minimum and a maximum.
#define ARITHMETIC(combine, divide, Bits, is_float, to_float, to_bits)                                   \
    INLINE Bits combine(Bits a, Bits b, int step, struct Operator op) {                                  \
        if (step == SUM) return is_float ? to_bits(to_float(a) + to_float(b)) : a + b;                   \
        if (step == PRODUCT) return is_float ? to_bits(to_float(a) * to_float(b)) : a * b;               \
        const Bits sign = (Bits)(is_float || op.is_signed_integer) << (8 * partial_size(op.number) - 1); \
        if (!is_float) {                                                                                 \
            /* With these bits flipped, the wanted integer is the lesser as an unsigned one. */          \
            const Bits flipped = op.reduction == MAX ? ~sign : sign;                                     \
            return (a ^ flipped) < (b ^ flipped) ? a : b;                                                \
        }                                                                                                \
        /* The greater of two floats is the negated lesser of their negations. */                        \
        const Bits negation = op.reduction == MAX ? sign : 0, x = a ^ negation, y = b ^ negation;        \
        /* If neither is less, they are equal or one is a NaN. `|` keeps -0, and a NaN a NaN. */         \
        return (to_float(x) < to_float(y) ? x : to_float(y) < to_float(x) ? y : x | y) ^ negation;       \
    }                                                                                                    \
                                                                                                         \
    /* A float's quotient is correctly rounded, and an integer's is rounded towards zero. */             \
    INLINE Bits divide(Bits sum, struct Operator op) {                                                   \
        if (is_float) return to_bits(to_float(sum) / op.count);                                          \
        const Bits sign = (Bits)op.is_signed_integer << (8 * partial_size(op.number) - 1);               \
        const Bits quotient = (sum & sign ? 2 * sign - sum : sum) / op.count;                            \
        return sum & sign ? -quotient : quotient;                                                        \
    }

ARITHMETIC(combine, divide, u32, is_single(op.number), as_float, as_bits)
ARITHMETIC(combine_long, divide_long, u64, (op.number == F64), as_double, as_long_bits)

// Elements and partial results stay packed in words, so that a thread needs few registers.
INLINE u32 mask_of(int size) { return 0xffffffff >> (32 - 8 * size); }
INLINE u32 field(u32 word, int byte, int size) { return word >> 8 * byte & mask_of(size); }

INLINE void set_field(u32 *word, int byte, int size, u32 value) {
    *word = *word & ~(mask_of(size) << 8 * byte) | (value & mask_of(size)) << 8 * byte;
}

INLINE u32 get(const u32 *words, int index, int size) { return field(words[index * size / 4], index * size % 4, size); }
INLINE void set(u32 *words, int index, int size, u32 value) { set_field(&words[index * size / 4], index * size % 4, size, value); }
INLINE u64 get_long(const u32 *words, int index) { return words[2 * index] | (u64)words[2 * index + 1] << 32; }

INLINE void set_long(u32 *words, int index, u64 value) {
    words[2 * index] = value;
    words[2 * index + 1] = value >> 32;
}

INLINE struct Partials widen_all(struct Wide wide, int elements, int number) {
    struct Partials partials = {{wide.words[0], wide.words[1], wide.words[2], wide.words[3]}};
    if (is_half(number)) {
        for (int index = 0; index < elements; index++) partials.words[index] = widen(get(wide.words, index, 2), number);
    }
    return partials;
}

// Takes each partial result one step on. `step` is as for `combine`, or AVERAGE to divide.
INLINE void advance(u32 *partials, const u32 *next, int elements, int step, struct Operator op) {
    const int size = partial_size(op.number);
    if (size == 8) {
        for (int index = 0; index < elements; index++) {
            const u64 partial = get_long(partials, index);
            set_long(partials, index,
                     step == AVERAGE ? divide_long(partial, op) : combine_long(partial, get_long(next, index), step, op));
        }
        return;
    }
    // Unrolled, this loop over a word's 8-bit integers would take registers from every type.
#pragma unroll 1
    for (int byte = 0; byte < 4; byte += size) {
        for (int word = 0; word < (elements == 1 ? 1 : elements * size / 4); word++) {
            const u32 partial = field(partials[word], byte, size);
            set_field(&partials[word], byte, size,
                      step == AVERAGE ? divide(partial, op) : combine(partial, field(next[word], byte, size), step, op));
        }
    }
}

INLINE struct Wide narrow_all(const u32 *partials, int elements, int number) {
    struct Wide wide = {{partials[0], partials[1], partials[2], partials[3]}};
    for (int index = 0; index < elements; index++) {
        if (number == F64) set_long(wide.words, index, narrow_long(get_long(partials, index)));
        if (is_single(number)) set(wide.words, index, size_of(number), narrow(partials[index], number));
    }
    return wide;
}

// Combines each partial result with its next one. A thread branches on the reduction once for all its elements.
INLINE void combine_all(u32 *partials, const u32 *next, int elements, struct Operator op) {
    if (op.reduction == SUM || op.reduction == AVERAGE) {
        advance(partials, next, elements, SUM, op);
    } else if (op.reduction == PRODUCT) {
        advance(partials, next, elements, PRODUCT, op);
    } else {
        advance(partials, next, elements, MIN, op);
    }
}

INLINE struct Operator operator_of(int number, int reduction, u32 count) {
    struct Operator op;
    op.number = number == I8 ? U8 : number == I32 ? U32 : number == I64 ? U64 : number;
    op.is_signed_integer = op.number != number;
    op.reduction = reduction;
    op.count = count;
    return op;
}
