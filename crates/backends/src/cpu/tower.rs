//! The operations that only an image tower has.

use bytemuck::cast_slice_mut;
use tare_cpu::attention::{self, Rows, Seen, Segment, encode_row, padded_head, query_scale};
use tare_cpu::elementwise::{add_scaled, layer_norm};
use tare_cpu::parts::{Bands, Grid};
use tare_cpu::thread_pool::Workers;
use tare_models::{Heads, Norm, Patches, WeightId};
use tare_quant::{BlockType, RowFormat};
use tare_state::host;

use super::rowwise;
use crate::matrix::Matrix;
use crate::model::Model;

const HALVES: RowFormat = RowFormat::Blocks(BlockType::F16);

pub(super) fn stretch(workers: &mut Workers, table: &Matrix, patches: Patches, out: &mut [f32]) {
    let isa = workers.isa;
    rowwise::each(workers, out, table.columns(), |index, row, scratch| {
        let corner = &mut scratch[..row.len()];
        row.fill(0.0);
        for (number, share) in patches.shares(index, table.rows()) {
            table.decode_row(number, corner);
            add_scaled(isa, corner, share, row);
        }
    });
}

pub(super) fn normalize(
    workers: &mut Workers,
    model: &Model,
    norm: Norm,
    bias: WeightId,
    [input, out]: [&mut [f32]; 2],
) {
    let isa = workers.isa;
    let locks = [norm.weight, bias].map(|id| host::read(model.vector(id)));
    let weights = locks.each_ref().map(|lock| lock.slice::<f32>());
    rowwise::map(workers, input, out, norm.run, |input, row| layer_norm(isa, input, weights, norm.eps, row));
}

/// The results replace the queries. `inner` is room for all three with each head's rows together, padded for the kernel.
pub(super) fn attend_all(workers: &mut Workers, heads: Heads, [queries, keys, values, inner]: [&mut [f32]; 4]) {
    let isa = workers.isa;
    let width = heads.query_width();
    let size = heads.key_dim;
    let padded = padded_head(size);
    let count = queries.len() / width;
    // Where the `index`th of the rows by head is among the rows by patch.
    let source = |index: usize| index % count * width + index / count * size;

    let (by_head, stored) = inner.split_at_mut(inner.len() / 2);
    let scale = query_scale(size);
    rowwise::each(workers, by_head, padded, |index, row, _| {
        row.fill(0.0);
        add_scaled(isa, &queries[source(index)..][..size], scale, row);
    });
    let (stored_keys, stored_values) = stored.split_at_mut(stored.len() / 2);
    for (given, stored) in [(&*keys, &mut *stored_keys), (&*values, &mut *stored_values)] {
        rowwise::each(workers, stored, padded / 2, |index, row, scratch| {
            scratch[..size].copy_from_slice(&given[source(index)..][..size]);
            scratch[size..padded].fill(0.0);
            encode_row(isa, HALVES, &scratch[..padded], cast_slice_mut(row));
        });
    }

    let head_words = count * padded / 2;
    let each_head =
        by_head.chunks_mut(count * padded).zip(stored_keys.chunks(head_words).zip(stored_values.chunks(head_words)));
    // Queries that share a pass over the keys decode them only once, but each thread needs a part.
    let for_each_thread = count.div_ceil(workers.thread_pool.members()).next_multiple_of(attention::BLOCK_QUERIES);
    let bands = Bands::Every(for_each_thread.min(attention::sharing_queries(padded)));
    for (queries, (keys, values)) in each_head {
        let [keys, values] = [keys, values].map(|words| Rows::plain(HALVES, bytemuck::cast_slice(words)));
        let segments = &[Segment { keys, values, positions: 0..count }];
        // A query that comes after the last key sees them all.
        let seen = Seen { segments, position: count, window: None, sinks: &[] };
        workers.for_each(Grid::new(queries, padded, padded, bands), |mut tile, scratch| {
            attention::attend_blocks(isa, &mut tile, padded, seen, scratch);
        });
    }

    rowwise::each(workers, queries, width, |patch, row, _| {
        for (head, out) in row.chunks_exact_mut(size).enumerate() {
            out.copy_from_slice(&by_head[(head * count + patch) * padded..][..size]);
        }
    });
}
