//! The steps that read and write what each sequence remembers.

use candle_core::Result;
use tare_cuda::{Chosen, DeltaLayer, Recurrence, Rows, Run, Side, Tiers};
use tare_models::{Attention, Convolution, DeltaRule, Norm, Value};
use tare_plan::GpuScratch;
use tare_plan::steps::Rotation;
use tare_state::{Destination, Layer, Store};

use super::steps::Cuda;
use crate::backend::Feed;

fn side(store: &Store) -> Side<'_> {
    let tiers = store.tiers.as_ref().map(|own| Tiers { window: &own.window, means: &own.means, balance: &own.balance });
    let pages = store.pages.as_ref().and_then(|pages| Some((store.paging(), pages.on_device.as_ref()?)));
    Side { format: store.kind.row_format(), rows: &store.rows, tiers, pages }
}

/// A full ring takes a token at a time, unless the tokens are enough to attend in tiles.
fn reserve(cache: &mut Layer, position: usize, offered: usize) -> Destination {
    let formats = [&cache.keys, &cache.values].map(|store| store.kind.row_format());
    match cache.rows_left_in_full_ring(position).map(|rows| rows.min(offered).min(GpuScratch::SPREAD_TOKENS)) {
        Some(tokens) if Run::is_tiled(formats, tokens) => cache.reserve_in_full_ring(position, tokens),
        _ => cache.reserve(position, offered),
    }
}

impl Cuda {
    /// All feeds go together, each with as many tokens as its cache has room for, until none has any left.
    pub(super) fn attend(
        &mut self,
        op: Attention,
        rotation: Rotation,
        result: Value,
        feeds: &mut [Feed],
    ) -> Result<()> {
        let attention = tare_cuda::Attention {
            queries: &self.activations[&op.queries],
            keys: &self.activations[&op.keys],
            values: &self.activations[&op.values],
            out: &self.activations[&result],
            heads: op.heads.queries,
            kv_heads: op.heads.kv,
            head_dim: op.heads.key_dim,
            norms: rotation.norms.map(|norms| norms.map(|norm| self.model.vector(norm.weight))),
            eps: rotation.norms.map_or(0.0, |[of_queries, _]| of_queries.eps),
            angles: &self.angles[rotation.rotary],
            pairs: self.model.rotaries[rotation.rotary].pairs(),
            sinks: op.focus.sinks.map(|sinks| self.model.vector(sinks)),
            chosen: op.focus.chosen.map(|(groups, index)| Chosen {
                groups: Rows { tensor: &self.activations[&groups], width: index.groups },
                group_tokens: index.group_tokens,
            }),
        };
        let mut all_done = vec![0; feeds.len()];
        loop {
            let mut runs = Vec::with_capacity(feeds.len());
            let mut end = 0;
            for (feed, done) in feeds.iter_mut().zip(&mut all_done) {
                let left = feed.tokens.len() - *done;
                end += feed.tokens.len();
                if left == 0 {
                    continue;
                }
                let position = feed.sequence.tokens().len() + *done;
                let cache = feed.sequence.layer_mut(op.cache);
                let room = reserve(cache, position, left);
                *done += room.tokens;
                runs.push(Run {
                    sides: [side(&cache.keys), side(&cache.values)],
                    rows: end - left..end - left + room.tokens,
                    position: room.row,
                    seen: cache.last_row_seen(position) + 1,
                    shift: room.shift,
                    retired: cache.retired_tokens(),
                });
            }
            if runs.is_empty() {
                return Ok(());
            }
            self.queue.attend(&attention, &runs)?;
        }
    }

    pub(super) fn delta(
        &mut self,
        convolution: Convolution,
        rule: &DeltaRule,
        norm: Norm,
        gate: tare_cuda::Activation,
        [gates, result]: [Value; 2],
        feeds: &mut [Feed],
    ) -> Result<()> {
        let layer = DeltaLayer {
            mixed: &self.activations[&rule.mixed],
            strengths: &self.activations[&rule.strengths],
            steps: &self.activations[&rule.steps],
            gates: &self.activations[&gates],
            gate,
            out: &self.activations[&result],
            taps: self.model.vector(convolution.weight),
            step_bias: self.model.vector(rule.step_bias),
            decay: self.model.vector(rule.decay),
            norm: self.model.vector(norm.weight),
            eps: norm.eps,
            key_heads: rule.heads.keys,
            value_heads: rule.heads.values,
            key_dim: rule.heads.key_dim,
            value_dim: rule.heads.value_dim,
            is_tiled: rule.heads.is_tiled,
        };
        let mut runs = Vec::with_capacity(feeds.len());
        let mut row = 0;
        for feed in feeds {
            let rows = row..row + feed.tokens.len();
            row = rows.end;
            // This marks the state as changed.
            feed.sequence.recurrent_mut(rule.state);
            let states = feed.sequence.recurrent_layers();
            runs.push(Recurrence {
                matrices: &states[rule.state].matrices,
                past: &states[convolution.state].past,
                rows,
            });
        }
        self.queue.delta(&layer, &runs)
    }
}
