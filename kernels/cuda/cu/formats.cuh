// Each block format, a unit of eight values at a time. `kernels/quant` states the layouts.
//
// Rows of floats, Q4_K and Q5_K start on 16 bytes, and of FP8 on 8. MXFP4 is not aligned, and the rest are to 2 bytes.
#pragma once

#include "warp.cuh"
// The build script writes it from the grids in `kernels/quant`.
#include "grids.cuh"

// The ids of `BlockType`, then the levels of a tiered cache as 100 + bits.
enum Kind : u32 {
    F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13,
    Q6_K = 14, IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ1_S = 19, IQ4_NL = 20, IQ3_S = 21, IQ2_S = 22, IQ4_XS = 23,
    IQ1_M = 29, BF16 = 30, TQ1_0 = 34, TQ2_0 = 35, MXFP4 = 39, NVFP4 = 40, Q1_0 = 41, Q2_0 = 42, PQ2_0 = 142, F8_E4M3 = 255,
    LEVELS_2 = 102, LEVELS_3 = 103, LEVELS_4 = 104, LEVELS_8 = 108,
};

#define EACH_WEIGHT_KIND(DO)                                                                                        \
    DO(F32) DO(F16) DO(BF16) DO(F8_E4M3) DO(Q4_0) DO(Q4_1) DO(Q5_0) DO(Q5_1) DO(Q8_0) DO(Q2_K) DO(Q3_K) DO(Q4_K)    \
    DO(Q5_K) DO(Q6_K) DO(IQ1_S) DO(IQ1_M) DO(IQ2_XXS) DO(IQ2_XS) DO(IQ2_S) DO(IQ3_XXS) DO(IQ3_S) DO(IQ4_NL)         \
    DO(IQ4_XS) DO(MXFP4) DO(NVFP4) DO(TQ1_0) DO(TQ2_0) DO(Q1_0) DO(Q2_0) DO(PQ2_0)

DEVICE float scale_at(const u8* at) { return from_f16(load<u16>(at)); }

DEVICE u32 four_bytes(const u8* at) { return load<u16>(at) | u32(load<u16>(at + 2)) << 16; }
DEVICE uint2 eight_bytes(const u8* at) { return make_uint2(four_bytes(at), four_bytes(at + 4)); }

// The same bits of each of eight bytes.
DEVICE uint2 field(uint2 bytes, u32 shift, u32 mask) {
    return make_uint2(bytes.x >> shift & mask * 0x01010101u, bytes.y >> shift & mask * 0x01010101u);
}

DEVICE uint2 topped(uint2 low, uint2 top, u32 bits = 4) { return make_uint2(low.x | top.x << bits, low.y | top.y << bits); }

// v = scale × (byte − zero) − minimum. A byte under the exponent of 2²³ is already a float, and making it so is
// several times faster than converting it.
DEVICE void widen(uint2 bytes, float zero, float scale, float minimum, float* v) {
#pragma unroll
    for (u32 i = 0; i < UNIT; i++) {
        const float lifted = __uint_as_float(__byte_perm(i < 4 ? bytes.x : bytes.y, 0x4b000000u, 0x7440 | i % 4));
        v[i] = scale * (lifted - (8388608.0f + zero)) - minimum;
    }
}

DEVICE void widen_signed(uint2 bytes, float scale, float* v) {
    widen(make_uint2(bytes.x ^ 0x80808080u, bytes.y ^ 0x80808080u), 128, scale, 0, v);
}

template <u32 KIND> DEVICE void widen_halves(uint4 all, float* v) {
    const u32 pairs[4] = {all.x, all.y, all.z, all.w};
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
        v[2 * i] = KIND == F16 ? from_f16(pairs[i]) : __uint_as_float(pairs[i] << 16);
        v[2 * i + 1] = KIND == F16 ? from_f16(pairs[i] >> 16) : __uint_as_float(pairs[i] & 0xffff0000u);
    }
}

// One quarter of 32 nibbles, where byte i holds values i and i + 16.
DEVICE uint2 nibbles_of(const u8* packed, u32 quarter) {
    return field(eight_bytes(packed + quarter % 2 * 8), quarter / 2 * 4, 15);
}

// Four levels as the bytes of a word.
DEVICE constexpr u32 four(int a, int b, int c, int d) { return u32(u8(a)) | u32(u8(b)) << 8 | u32(u8(c)) << 16 | u32(u8(d)) << 24; }

// Each of four bytes, below 16, picks a byte of the table.
DEVICE u32 picked(u32 bytes, uint4 table) {
    const u32 nibbles = __byte_perm(bytes | bytes >> 4, 0, 0x4420), within = nibbles & 0x7777;
    return __byte_perm(__byte_perm(table.x, table.y, within), __byte_perm(table.z, table.w, within), 0x3210 | (nibbles >> 1 & 0x4444));
}

DEVICE void widen_picked(uint2 nibbles, uint4 levels, float scale, float* v) {
    widen_signed(make_uint2(picked(nibbles.x, levels), picked(nibbles.y, levels)), scale, v);
}

// The levels of four codes from a grid, whose nibbles are for values 0, 2, 1 and 3.
DEVICE u32 grid_levels(u32 codes, u32 low, u32 high) { return __byte_perm(__byte_perm(low, high, codes), 0, 0x3120); }

DEVICE uint2 entry_of_eight(u32 entry, u32 levels) {
    return make_uint2(grid_levels(entry & 0x3333, levels, 0), grid_levels(entry >> 2 & 0x3333, levels, 0));
}

// Bit i of `signs` is value i's.
DEVICE void widen_with_signs(uint2 levels, u32 signs, float scale, float* v) {
    widen(levels, 0, scale, 0, v);
#pragma unroll
    for (u32 i = 0; i < UNIT; i++) v[i] = __uint_as_float(__float_as_uint(v[i]) ^ (signs << (31 - i) & 0x80000000u));
}

// Seven signs, and an eighth that makes the number of negatives even.
DEVICE u32 eight_signs(u32 bits) { return (bits & 127) | (__popc(bits & 127) & 1) << 7; }

// IQ1, IQ2 and IQ3. `run` is the unit's place in its block of 256.
template <u32 KIND> DEVICE void decode_codebook(const u8* row, u32 unit, float* v) {
    constexpr u32 BYTES = KIND == IQ1_S ? 50 : KIND == IQ1_M ? 56 : KIND == IQ2_XXS ? 66 : KIND == IQ2_XS ? 74
                        : KIND == IQ2_S ? 82 : KIND == IQ3_XXS ? 98 : 110;
    const u8* block = row + unit / 32 * BYTES;
    const u32 run = unit % 32, quarter = unit % 4;
    if constexpr (KIND == IQ1_S || KIND == IQ1_M) {
        u32 index, small, down, scale;
        if constexpr (KIND == IQ1_S) {
            const u32 rest = load<u16>(block + 34 + run / 4 * 2);
            index = load<u8>(block + 2 + run) | (rest >> 3 * quarter & 7) << 8;
            small = rest >> 12 & 7, down = rest >> 15, scale = load<u16>(block);
        } else {
            const u32 top = load<u8>(block + 32 + run / 2) >> run % 2 * 4;
            const uint2 words = eight_bytes(block + 48);
            index = load<u8>(block + run) | (top & 7) << 8, down = top >> 3 & 1;
            small = (run < 16 ? words.x : words.y) >> (run / 8 % 2 * 16 + run / 2 % 4 * 3) & 7;
            scale = (words.x >> 12 & 15) | (words.x >> 24 & 0xf0) | (words.y >> 4 & 0xf00) | (words.y >> 16 & 0xf000);
        }
        widen(entry_of_eight(GRID_IQ1[index], four(0, 8, 16, 0)), down ? 9 : 7, from_f16(scale) * float(1 + 2 * small) / 8, 0, v);
    } else if constexpr (KIND == IQ3_XXS) {
        const u32 indices = load<u16>(block + 2 + 2 * run), rest = four_bytes(block + 66 + run / 4 * 4);
        constexpr u32 LOW = four(4, 12, 20, 28), HIGH = four(36, 44, 52, 62);
        const uint2 levels = make_uint2(
            grid_levels(GRID_IQ3_XXS[indices & 255] & 0x7777, LOW, HIGH), grid_levels(GRID_IQ3_XXS[indices >> 8] & 0x7777, LOW, HIGH));
        widen_with_signs(levels, eight_signs(rest >> 7 * quarter), scale_at(block) * (0.5f + float(rest >> 28)) * 0.5f, v);
    } else if constexpr (KIND == IQ3_S) {
        const u32 indices = load<u16>(block + 2 + 2 * run), tops = load<u8>(block + 66 + run / 4) >> 2 * quarter;
        const u32 small = load<u8>(block + 106 + run / 8) >> run / 4 % 2 * 4 & 15;
        constexpr u32 LOW = four(1, 3, 5, 7), HIGH = four(9, 11, 13, 15);
        const uint2 levels = make_uint2(
            grid_levels(GRID_IQ3_S[(indices & 255) | (tops & 1) << 8] & 0x7777, LOW, HIGH),
            grid_levels(GRID_IQ3_S[indices >> 8 | (tops & 2) << 7] & 0x7777, LOW, HIGH));
        widen_with_signs(levels, load<u8>(block + 74 + run), scale_at(block) * float(1 + 2 * small), v);
    } else {
        u32 entry, signs, small;
        if constexpr (KIND == IQ2_XXS) {
            const u32 rest = four_bytes(block + 6 + run / 4 * 8);
            entry = GRID_IQ2_XXS[load<u8>(block + 2 + run / 4 * 8 + quarter)];
            signs = eight_signs(rest >> 7 * quarter), small = rest >> 28;
        } else if constexpr (KIND == IQ2_XS) {
            const u32 both = load<u16>(block + 2 + 2 * run);
            entry = GRID_IQ2_XS[both & 511], signs = eight_signs(both >> 9);
            small = load<u8>(block + 66 + run / 4) >> quarter / 2 * 4 & 15;
        } else {
            static_assert(KIND == IQ2_S);
            entry = GRID_IQ2_S[load<u8>(block + 2 + run) | (load<u8>(block + 66 + run / 4) >> 2 * quarter & 3) << 8];
            signs = load<u8>(block + 34 + run), small = load<u8>(block + 74 + run / 4) >> quarter / 2 * 4 & 15;
        }
        widen_with_signs(entry_of_eight(entry, four(8, 25, 43, 0)), signs, scale_at(block) * (0.5f + float(small)) * 0.25f, v);
    }
}

// The digits of four bytes that are fractions of 256 in base 3, once `power` has brought them to the front.
DEVICE u32 four_digits(u32 bytes, u32 power) {
    const u32 even = ((bytes & 0x00ff00ffu) * power & 0x00ff00ffu) * 3, odd = ((bytes >> 8 & 0x00ff00ffu) * power & 0x00ff00ffu) * 3;
    return (even >> 8 & 0x00ff00ffu) | (odd & 0xff00ff00u);
}

// Each of four bits, or of a byte's four pairs of bits, in a byte of its own.
DEVICE u32 dealt_bits(u32 bits) { return (bits & 15) * 0x00204081u & 0x01010101u; }
DEVICE u32 dealt_pairs(u32 byte) { return (byte | byte << 6 | byte << 12 | byte << 18) & 0x03030303u; }

// TQ1_0, TQ2_0, Q1_0 and both layouts of Q2_0.
template <u32 KIND> DEVICE void decode_ternary(const u8* row, u32 unit, float* v) {
    if constexpr (KIND == TQ1_0) {
        const u8* block = row + unit / 32 * 54;
        const u32 run = unit % 32;
        const u32 first = run < 20 ? run % 4 * 8 : run < 30 ? 32 + run % 2 * 8 : 48;
        const u32 digit = run < 20 ? run / 4 : run < 30 ? (run - 20) / 2 : run % 2 * 2;
        const u32 power = digit == 4 ? 81 : four(1, 3, 9, 27) >> 8 * digit & 255;
        const u32 front = four_bytes(block + first);
        const u32 back = run < 30 ? four_digits(four_bytes(block + first + 4), power) : four_digits(front, 3 * power);
        widen(make_uint2(four_digits(front, power), back), 1, scale_at(block + 52), 0, v);
    } else if constexpr (KIND == TQ2_0) {
        const u8* block = row + unit / 32 * 66;
        widen(field(eight_bytes(block + unit / 16 % 2 * 32 + unit % 4 * 8), unit / 4 % 4 * 2, 3), 1, scale_at(block + 64), 0, v);
    } else if constexpr (KIND == Q1_0) {
        const u8* block = row + unit / 16 * 18;
        const u32 bits = load<u8>(block + 2 + unit % 16);
        widen(make_uint2(2 * dealt_bits(bits), 2 * dealt_bits(bits >> 4)), 1, scale_at(block), 0, v);
    } else {
        constexpr u32 UNITS = KIND == Q2_0 ? 8 : 16;
        const u8* block = row + unit / UNITS * (2 + 2 * UNITS);
        const u32 pairs = load<u16>(block + 2 + unit % UNITS * 2);
        widen(make_uint2(dealt_pairs(pairs & 255), dealt_pairs(pairs >> 8)), 1, scale_at(block), 0, v);
    }
}

DEVICE void widen_fp4(uint2 nibbles, float half_scale, float* v) {
    widen_picked(nibbles, uint4{four(0, 1, 2, 3), four(4, 6, 8, 12), four(0, -1, -2, -3), four(-4, -6, -8, -12)}, half_scale, v);
}

// FP8 and NVFP4 come without the scales that are kept apart.
template <u32 KIND> DEVICE void decode(const u8* row, u32 unit, float* v) {
    const u32 quarter = unit % 4;
    if constexpr (KIND == F32) {
        load_floats(reinterpret_cast<const float*>(row) + UNIT * unit, v);
    } else if constexpr (KIND == F16 || KIND == BF16) {
        widen_halves<KIND>(load_once(row + 16 * unit), v);
    } else if constexpr (KIND == Q8_0) {
        const u8* block = row + unit / 4 * 34;
        widen_signed(eight_bytes(block + 2 + 8 * quarter), scale_at(block), v);
    } else if constexpr (KIND == F8_E4M3) {
        const uint2 bytes = load<uint2>(row + UNIT * unit);
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) {
            // Under the sign and one more bit of exponent, the other seven bits are an f16 of 1/256 the value.
            const u32 byte = (i < 4 ? bytes.x : bytes.y) >> i % 4 * 8;
            v[i] = (byte & 127) == 127 ? NAN : 256 * from_f16((byte & 128) << 8 | (byte & 127) << 7);
        }
    } else if constexpr (KIND == Q4_0 || KIND == Q4_1 || KIND == Q5_0 || KIND == Q5_1) {
        constexpr bool FIFTH = KIND == Q5_0 || KIND == Q5_1, MINIMUM = KIND == Q4_1 || KIND == Q5_1;
        constexpr u32 FIFTHS = MINIMUM ? 4 : 2, NIBBLES = FIFTHS + (FIFTH ? 4 : 0);
        const u8* block = row + unit / 4 * (NIBBLES + 16);
        uint2 levels = nibbles_of(block + NIBBLES, quarter);
        if constexpr (FIFTH) {
            const u32 bits = load<u8>(block + FIFTHS + quarter);
            levels = topped(levels, make_uint2(dealt_bits(bits), dealt_bits(bits >> 4)));
        }
        widen(levels, MINIMUM ? 0 : FIFTH ? 16 : 8, scale_at(block), MINIMUM ? -scale_at(block + 2) : 0, v);
    } else if constexpr (KIND == IQ4_NL || KIND == IQ4_XS) {
        const uint4 levels{four(-127, -104, -83, -65), four(-49, -35, -22, -10), four(1, 13, 25, 38), four(53, 69, 89, 113)};
        if constexpr (KIND == IQ4_NL) {
            const u8* block = row + unit / 4 * 18;
            widen_picked(nibbles_of(block + 2, quarter), levels, scale_at(block), v);
        } else {
            const u8* block = row + unit / 32 * 136;
            const u32 group = unit / 4 % 8;
            const uint2 header = load<uint2>(block);
            const u32 small = (header.y >> 4 * group & 15) | (header.x >> (16 + 2 * group) & 3) << 4;
            const uint2 nibbles = field(load<uint2>(block + 8 + 16 * group + quarter % 2 * 8), quarter / 2 * 4, 15);
            widen_picked(nibbles, levels, from_f16(header.x) * (float(small) - 32), v);
        }
    } else if constexpr (KIND == MXFP4) {
        const u8 *block = row + unit / 4 * 17, *packed = block + 1 + quarter % 2 * 8;
        u32 words[2] = {};
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) words[i / 4] |= u32(load<u8>(packed + i)) << i % 4 * 8;
        const u32 exponent = load<u8>(block);
        const float half_scale = __uint_as_float(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23);
        widen_fp4(field(make_uint2(words[0], words[1]), quarter / 2 * 4, 15), half_scale, v);
    } else if constexpr (KIND == NVFP4) {
        const u8* block = row + unit / 8 * 36;
        const u32 group = unit / 2 % 4, scale = load<u8>(block + group);
        widen_fp4(field(eight_bytes(block + 4 + 8 * group), unit % 2 * 4, 15), scale == 127 ? 0 : 128 * from_f16((scale & 127) << 7), v);
    } else if constexpr (KIND == TQ1_0 || KIND == TQ2_0 || KIND == Q1_0 || KIND == Q2_0 || KIND == PQ2_0) {
        decode_ternary<KIND>(row, unit, v);
    } else if constexpr (KIND == Q2_K) {
        const u8* block = row + unit / 32 * 84;
        const u32 group = load<u8>(block + unit % 32 / 2), both = load<u32>(block + 80);
        const uint2 pairs = field(eight_bytes(block + 16 + unit / 16 % 2 * 32 + 8 * quarter), unit / 4 % 4 * 2, 3);
        widen(pairs, 0, from_f16(both) * float(group & 15), from_f16(both >> 16) * float(group >> 4), v);
    } else if constexpr (KIND == Q3_K) {
        const u8* block = row + unit / 32 * 110;
        const u32 group = unit % 32 / 2;
        const u32 small = (load<u8>(block + 96 + group % 8) >> group / 8 * 4 & 15) | (load<u8>(block + 104 + group % 4) >> group / 4 * 2 & 3) << 4;
        const uint2 pairs = field(eight_bytes(block + 32 + unit / 16 % 2 * 32 + 8 * quarter), unit / 4 % 4 * 2, 3);
        const uint2 thirds = field(eight_bytes(block + 8 * quarter), unit / 4 % 8, 1);
        widen(topped(pairs, thirds, 2), 4, scale_at(block + 108) * (float(small) - 32), 0, v);
    } else if constexpr (KIND == Q4_K || KIND == Q5_K) {
        constexpr u32 BYTES = KIND == Q4_K ? 144 : 176;
        const u8* block = row + unit / 32 * BYTES;
        const u32 group = unit / 4 % 8, shift = group % 4 * 8;
        const uint4 header = load<uint4>(block);
        const u32 a = header.y >> shift, b = header.z >> shift, c = header.w >> shift;
        const u32 scale = group < 4 ? a & 63 : (c & 15) | (a >> 2 & 48);
        const u32 minimum = group < 4 ? b & 63 : (c >> 4 & 15) | (b >> 2 & 48);
        uint2 levels = field(load<uint2>(block + BYTES - 128 + group / 2 * 32 + 8 * quarter), group % 2 * 4, 15);
        if constexpr (KIND == Q5_K) levels = topped(levels, field(load<uint2>(block + 16 + 8 * quarter), group, 1));
        widen(levels, 0, from_f16(header.x) * float(scale), from_f16(header.x >> 16) * float(minimum), v);
    } else if constexpr (KIND == Q6_K) {
        const u8* block = row + unit / 32 * 210;
        const u32 side = unit / 16 % 2, run = unit / 4 % 4;
        const uint2 low = field(eight_bytes(block + side * 64 + run % 2 * 32 + 8 * quarter), run / 2 * 4, 15);
        const uint2 top = field(eight_bytes(block + 128 + side * 32 + 8 * quarter), run * 2, 3);
        const float scale = float(load<signed char>(block + 192 + unit % 32 / 2));
        widen(topped(low, top), 32, scale_at(block + 208) * scale, 0, v);
    } else {
        decode_codebook<KIND>(row, unit, v);
    }
}
