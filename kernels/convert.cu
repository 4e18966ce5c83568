// Multiplies elements by a factor, widens 8-bit floats to f32, or narrows them again.
//
// After a change, run `python3 kernels/build_ptx.py` and commit convert.ptx.
// src/driver/kernel_arguments.rs has the same struct, and says what each field means.

#include "arithmetic.cuh"

// These continue the numbers of the types that can be reduced.
enum Float8 { E4M3 = U64 + 1, E5M2 };
enum FactorKind { NO_FACTOR, FACTOR_BITS, FACTOR_ADDRESS };

struct ConvertArguments {
    u64 dst;
    u64 src;
    u64 row_elements;
    u64 rows;
    u64 src_pitch;
    u64 factor;
    u32 factor_kind;
    u32 from;
    u32 to;
    u32 unused;
};

INLINE int is_float8(int type) { return type == E4M3 || type == E5M2; }
INLINE int bytes_of(int type) { return is_float8(type) ? 1 : size_of(operator_of(type, PRODUCT, 1).number); }

INLINE u64 load_element(u64 address, int size) {
    return size == 1 ? *(const u8 *)address : size == 2 ? *(const u16 *)address : size == 4 ? *(const u32 *)address : *(const u64 *)address;
}

INLINE void store_element(u64 address, int size, u64 element) {
    if (size == 1) *(u8 *)address = element;
    if (size == 2) *(u16 *)address = element;
    if (size == 4) *(u32 *)address = element;
    if (size == 8) *(u64 *)address = element;
}

// E5M2 is the upper byte of an f16. E4M3 has a bias that is less by 8, no infinity, and one NaN of each sign.
INLINE u32 widen_float8(u32 element, int type) {
    if (type == E5M2) return widen(element << 8, F16);
    const u32 magnitude = element & 0x7f;
    return magnitude == 0x7f ? 0x7fffffff : as_bits(from_f16((element & 0x80) << 8 | magnitude << 7) * 256);
}

// Rounds to nearest even. What is too large, infinity too, becomes the largest finite number.
INLINE u32 narrow_float8(u32 single, int type) {
    const u32 digits = type == E4M3 ? 3 : 2, bias = type == E4M3 ? 7 : 15, largest = type == E4M3 ? 0x7e : 0x7b;
    const u32 magnitude = single & 0x7fffffff, dropped = 23 - digits;
    if (magnitude > 0x7f800000) return 0x7f;
    u32 rounded;
    if (magnitude < (128 - bias) << 23) {
        // The last digit of this power of two is worth one subnormal step, so the addition rounds to those.
        const u32 power = (128 - bias + dropped) << 23;
        rounded = as_bits(as_float(magnitude) + as_float(power)) - power;
    } else {
        rounded = ((magnitude + (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped) - ((127 - bias) << digits);
    }
    return (single >> 24 & 0x80) | (rounded < largest ? rounded : largest);
}

INLINE u64 widen_element(u64 element, int type) {
    return is_float8(type) ? widen_float8(element, type) : is_half(type) ? widen(element, type) : element;
}

INLINE u64 narrow_element(u64 wide, int type) {
    return is_float8(type) ? narrow_float8(wide, type) : is_single(type) ? narrow(wide, type) : type == F64 ? narrow_long(wide) : wide;
}

// Of two widened elements. An integer's product has the same low bits at any width, signed or not.
INLINE u64 multiply(u64 a, u64 b, int type) {
    if (is_float8(type) || is_single(type)) return as_bits(as_float(a) * as_float(b));
    return type == F64 ? as_long_bits(as_double(a) * as_double(b)) : a * b;
}

KERNEL gpuferry_convert(const struct ConvertArguments arguments) {
    const int from = arguments.from, src_size = bytes_of(from), dst_size = bytes_of(arguments.to);
    const u64 factor = widen_element(arguments.factor_kind == FACTOR_ADDRESS ? load_element(arguments.factor, src_size) : arguments.factor, from);
    const u64 threads = (u64)gridDim.x * blockDim.x;
    for (u64 row = 0; row < arguments.rows; row++) {
        for (u64 index = (u64)blockIdx.x * blockDim.x + threadIdx.x; index < arguments.row_elements; index += threads) {
            u64 wide = widen_element(load_element(arguments.src + row * arguments.src_pitch + index * src_size, src_size), from);
            if (arguments.factor_kind != NO_FACTOR) wide = multiply(wide, factor, from);
            store_element(arguments.dst + (row * arguments.row_elements + index) * dst_size, dst_size, narrow_element(wide, arguments.to));
        }
    }
}
