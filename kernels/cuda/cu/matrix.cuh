// A weight matrix in its stored type.
#pragma once

#include "formats.cuh"

// FP8 has a scale for each square of this side. NVFP4 has one for the matrix.
constexpr u32 SCALED_SIDE = 128;

struct Matrix {
    const u8* data;
    const float* bias;  // or null
    const u8* scales;   // as floats of `scale_kind`, or null
    u32 kind, rows, columns, row_bytes;
    u32 scale_kind, unused;
};

struct Row {
    const u8 *data, *scales;
    u32 scale_kind;
};

// Past the matrix's edge, its last row.
DEVICE Row row_of(const Matrix& m, u32 row) {
    row = min(row, m.rows - 1);
    const u32 square = m.kind == NVFP4 ? 0 : row / SCALED_SIDE * ((m.columns + SCALED_SIDE - 1) / SCALED_SIDE);
    return Row{m.data + u64(row) * m.row_bytes, m.scales ? m.scales + square * (m.scale_kind == F32 ? 4 : 2) : nullptr, m.scale_kind};
}

template <u32 KIND> DEVICE void weights_of(const Row& row, u32 unit, float* v) {
    decode<KIND>(row.data, unit, v);
    if constexpr (KIND == F8_E4M3 || KIND == NVFP4) {
        if (!row.scales) return;
        const u32 square = KIND == NVFP4 ? 0 : unit / (SCALED_SIDE / UNIT);
        const u32 bits = row.scale_kind == F32 ? load<u32>(row.scales + 4 * square) : load<u16>(row.scales + 2 * square);
        const float scale = row.scale_kind == F16 ? from_f16(bits) : __uint_as_float(row.scale_kind == BF16 ? bits << 16 : bits);
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) v[i] *= scale;
    }
}

// The same unit, rounded to bf16 if BRAIN and otherwise to f16.
template <u32 KIND, bool BRAIN> DEVICE uint4 rounded_weights_of(const Row& row, u32 unit) {
    if constexpr (KIND == (BRAIN ? BF16 : F16)) {
        return load_once(row.data + 16 * unit);
    } else {
        float v[UNIT];
        weights_of<KIND>(row, unit, v);
        return halves_of<BRAIN>(v);
    }
}

struct Unpack {
    Matrix matrix;
    void* out;  // [row][column]
    u32 first_row, kind;
};

// Some rows as floats of `kind`, on a grid of (row, units).
KERNEL(unpack, THREADS, 8, Unpack) {
    wait_for_inputs();
    const Row row = row_of(p.matrix, p.first_row + blockIdx.x);
    const u32 units = p.matrix.columns / UNIT;
    for (u32 unit = blockIdx.y * THREADS + threadIdx.x; unit < units; unit += gridDim.y * THREADS) {
        float v[UNIT] = {};
        switch (p.matrix.kind) {
#define CASE(KIND) case KIND: weights_of<KIND>(row, unit, v); break;
            EACH_WEIGHT_KIND(CASE)
#undef CASE
        }
        const u64 at = u64(blockIdx.x) * units + unit;
        if (p.kind == F32) store_floats(static_cast<float*>(p.out) + UNIT * at, v);
        else static_cast<uint4*>(p.out)[at] = halves_of(v, p.kind == BF16);
    }
}
