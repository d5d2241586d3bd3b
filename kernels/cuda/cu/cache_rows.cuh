// The formats of a cache's rows. A head is held a unit a lane, by `head_dim / UNIT` lanes.
#pragma once

#include "formats.cuh"

// The levels of the tiered types at 2, 3 and 4 bits, one table after another.
constexpr u32 LEVEL_COUNT = 4 + 8 + 16;
DEVICE const float* levels_of(u32 kind, const float* levels) { return levels + (1 << (kind - 100)) - 4; }

// A unit of a cache's row.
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
    levels = levels_of(kind, levels);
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
        if (writes && kind == F32) store_floats(reinterpret_cast<float*>(row) + UNIT * unit, v);
        else if (writes) reinterpret_cast<uint4*>(row)[unit] = halves_of(v, kind == BF16);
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

// Rounds a head to signed bytes under one scale, leaves in `v` what is then held, and stores that where `writes`.
DEVICE void encode_bytes(float* v, u32 lanes, u8* row, u32 unit, bool writes) {
    // The bits of a NaN are the largest of all, so it reaches the scale.
    u32 peak = 0;
#pragma unroll
    for (u32 i = 0; i < UNIT; i++) peak = max(peak, __float_as_uint(fabsf(v[i])));
    for (u32 distance = 1; distance < lanes; distance *= 2) peak = max(peak, across(peak, distance));
    const u32 stored = to_f16(__uint_as_float(peak) / 127);
    const float scale = from_f16(stored), inverse = scale == 0 ? 0 : 1 / scale;
    if (writes && unit == 0) *reinterpret_cast<u16*>(row) = u16(stored);
#pragma unroll
    for (u32 i = 0; i < UNIT; i++) {
        const float level = rintf(fminf(fmaxf(v[i] * inverse, -127), 127));
        if (writes) row[2 + UNIT * unit + i] = u8(int(level));
        v[i] = scale * level;
    }
}

// Stores a head as a tiered type's levels. `RowFormat::Levels` gives the layout, and the reason for the scale.
DEVICE void encode_levels(u32 kind, float* v, u32 lanes, const float* levels, u8* row, u32 unit) {
    if (kind == LEVELS_8) return encode_bytes(v, lanes, row, unit, true);
    const u32 bits = kind - 100, middle = 1 << (bits - 1), quarter = unit % 4;
    levels = levels_of(kind, levels);
    float energy = 0, overlap = 0;
#pragma unroll
    for (u32 i = 0; i < UNIT; i++) energy += v[i] * v[i];
    energy = sum_over(energy, lanes);
    const float spread = sqrtf(energy / float(lanes * UNIT));
    u8* packed = row + 2 + unit / 4 * 4 * bits;
    u32 pairs = 0, tops = 0;
#pragma unroll
    for (u32 i = 0; i < UNIT; i++) {
        u32 steps = 0;
        for (u32 step = middle + 1; step < 2 * middle; step++) steps += fabsf(v[i]) > spread * (levels[step - 1] + levels[step]) / 2;
        overlap += fabsf(v[i]) * levels[middle + steps];
        const u32 code = v[i] < 0 ? middle - 1 - steps : middle + steps, later = across(code, 2);
        if (bits == 4 && quarter < 2) packed[UNIT * quarter + i] = u8(code | later << 4);
        pairs |= (code & 3) << 2 * i, tops |= code >> 2 << i;
    }
    if (bits < 4) reinterpret_cast<u16*>(packed)[quarter] = u16(pairs);
    if (bits == 3) packed[8 + quarter] = u8(tops);
    overlap = sum_over(overlap, lanes);
    if (unit == 0) *reinterpret_cast<u16*>(row) = u16(to_f16(energy == 0 ? 0 : energy / overlap));
}
