// Each block format, a unit of eight values at a time. `kernels/quant` states the layouts.
//
// Rows of floats, Q4_K and Q5_K start on 16 bytes. The other formats are aligned to 2 bytes only.
#pragma once

#include "warp.cuh"

// ggml's type ids, then the levels of a tiered cache as 100 + bits.
enum Kind : u32 {
    F32 = 0, F16 = 1, Q4_0 = 2, Q5_0 = 6, Q8_0 = 8, Q4_K = 12, Q5_K = 13, Q6_K = 14, BF16 = 30,
    LEVELS_2 = 102, LEVELS_3 = 103, LEVELS_4 = 104, LEVELS_8 = 108,
};

#define EACH_WEIGHT_KIND(DO) DO(F32) DO(F16) DO(BF16) DO(Q4_0) DO(Q5_0) DO(Q8_0) DO(Q4_K) DO(Q5_K) DO(Q6_K)

DEVICE float scale_at(const u8* at) { return from_f16(load<u16>(at)); }

DEVICE uint2 eight_bytes(const u8* at) {
    return make_uint2(load<u16>(at) | u32(load<u16>(at + 2)) << 16, load<u16>(at + 4) | u32(load<u16>(at + 6)) << 16);
}

// The same bits of each of eight bytes.
DEVICE uint2 field(uint2 bytes, u32 shift, u32 mask) {
    return make_uint2(bytes.x >> shift & mask * 0x01010101u, bytes.y >> shift & mask * 0x01010101u);
}

DEVICE uint2 topped(uint2 nibbles, uint2 top) { return make_uint2(nibbles.x | top.x << 4, nibbles.y | top.y << 4); }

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

// One quarter of 32 nibbles, where byte i holds values i and i + 16.
DEVICE uint2 nibbles_of(const u8* packed, u32 quarter) {
    return field(eight_bytes(packed + quarter % 2 * 8), quarter / 2 * 4, 15);
}

template <u32 KIND> DEVICE void decode(const u8* row, u32 unit, float* v) {
    const u32 quarter = unit % 4;
    if constexpr (KIND == F32) {
        load_floats(reinterpret_cast<const float*>(row) + UNIT * unit, v);
    } else if constexpr (KIND == F16 || KIND == BF16) {
        const uint4 all = load<uint4>(row + 16 * unit);
        const u32 pairs[4] = {all.x, all.y, all.z, all.w};
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            v[2 * i] = KIND == F16 ? from_f16(pairs[i]) : __uint_as_float(pairs[i] << 16);
            v[2 * i + 1] = KIND == F16 ? from_f16(pairs[i] >> 16) : __uint_as_float(pairs[i] & 0xffff0000u);
        }
    } else if constexpr (KIND == Q8_0) {
        const u8* block = row + unit / 4 * 34;
        widen_signed(eight_bytes(block + 2 + 8 * quarter), scale_at(block), v);
    } else if constexpr (KIND == Q4_0) {
        const u8* block = row + unit / 4 * 18;
        widen(nibbles_of(block + 2, quarter), 8, scale_at(block), 0, v);
    } else if constexpr (KIND == Q5_0) {
        const u8* block = row + unit / 4 * 22;
        // The product moves each of four bits to the bottom of its own byte.
        const u32 bits = load<u8>(block + 2 + quarter), deal = 0x00204081u;
        const uint2 fifths = field(make_uint2((bits & 15) * deal, (bits >> 4) * deal), 0, 1);
        widen(topped(nibbles_of(block + 6, quarter), fifths), 16, scale_at(block), 0, v);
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
    } else {
        static_assert(KIND == Q6_K);
        const u8* block = row + unit / 32 * 210;
        const u32 side = unit / 16 % 2, run = unit / 4 % 4;
        const uint2 low = field(eight_bytes(block + side * 64 + run % 2 * 32 + 8 * quarter), run / 2 * 4, 15);
        const uint2 top = field(eight_bytes(block + 128 + side * 32 + 8 * quarter), run * 2, 3);
        const float scale = float(load<signed char>(block + 192 + unit % 32 / 2));
        widen(topped(low, top), 32, scale_at(block + 208) * scale, 0, v);
    }
}

// A unit of a cache's row. `levels` is the table of a tiered type below 8 bits.
DEVICE void decode_cached(u32 kind, const u8* row, u32 unit, const float* levels, float* v) {
    switch (kind) {
        case F32: return decode<F32>(row, unit, v);
        case F16: return decode<F16>(row, unit, v);
        case BF16: return decode<BF16>(row, unit, v);
        case Q8_0: return decode<Q8_0>(row, unit, v);
        case Q5_0: return decode<Q5_0>(row, unit, v);
        case Q4_0: return decode<Q4_0>(row, unit, v);
        case LEVELS_8: return widen_signed(eight_bytes(row + 2 + 8 * unit), scale_at(row), v);
    }
    const u8* packed = row + 2 + unit / 4 * 4 * (kind - 100);
    const float scale = scale_at(row);
    if (kind == LEVELS_4) {
        const uint2 codes = nibbles_of(packed, unit % 4);
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) v[i] = scale * levels[(i < 4 ? codes.x : codes.y) >> i % 4 * 8 & 15];
    } else {
        const u32 low = load<u16>(packed + unit % 4 * 2), top = kind == LEVELS_3 ? load<u8>(packed + 8 + unit % 4) : 0;
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) v[i] = scale * levels[(low >> 2 * i & 3) | (top >> i & 1) << 2];
    }
}

// Writes a unit of a row, where `writes`. The four lanes that hold a block of 32 work together.
DEVICE void encode(u32 kind, const float* v, u8* row, u32 unit, bool writes) {
    if (kind == F32 || kind == F16 || kind == BF16) {
        if (!writes) return;
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) {
            if (kind == F32) reinterpret_cast<float*>(row)[UNIT * unit + i] = v[i];
            else reinterpret_cast<u16*>(row)[UNIT * unit + i] = u16(kind == F16 ? to_f16(v[i]) : to_bf16(v[i]));
        }
        return;
    }
    // The value furthest from zero, and the earliest on a tie.
    const u32 quarter = unit % 4;
    float peak = 0;
#pragma unroll
    for (u32 i = 0; i < UNIT; i++) peak = fabsf(v[i]) > fabsf(peak) ? v[i] : peak;
    for (u32 distance = 1; distance < 4; distance *= 2) {
        const float other = across(peak, distance);
        if (quarter & distance ? fabsf(other) >= fabsf(peak) : fabsf(other) > fabsf(peak)) peak = other;
    }
    const float middle = kind == Q4_0 ? 8 : 16, scale = kind == Q8_0 ? fabsf(peak) / 127 : peak / -middle;
    const float inverse = scale == 0 ? 0 : 1 / scale;
    const u32 bytes = kind == Q8_0 ? 34 : kind == Q5_0 ? 22 : 18;
    u8* block = row + unit / 4 * bytes;
    if (writes && quarter == 0) *reinterpret_cast<u16*>(block) = u16(to_f16(scale));
    u32 fifths = 0;
#pragma unroll
    for (u32 i = 0; i < UNIT; i++) {
        if (kind == Q8_0) {
            if (writes) block[2 + 8 * quarter + i] = u8(int(roundf(v[i] * inverse)));
            continue;
        }
        const u32 level = u32(fminf(fmaxf(v[i] * inverse + (middle + 0.5f), 0), 2 * middle - 1));
        const u32 later = across(level, 2);
        fifths |= level >> 4 << i;
        if (writes && quarter < 2) block[bytes - 16 + 8 * quarter + i] = u8((level & 15) | later << 4);
    }
    if (writes && kind == Q5_0) block[2 + quarter] = u8(fifths);
}
