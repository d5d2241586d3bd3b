//! Choosing the groups of tokens that attention sees.

use candle_core::{Device, Result, Tensor};
use tare_models::{Index, IndexHeads};
use tare_state::IndexKeys;

use crate::backend::Feed;

/// The tokens and the groups that are scored at a time.
const BAND_TOKENS: usize = 8;
const TILE_GROUPS: usize = 2048;

/// The choice is made on the host, and stays there.
pub(super) fn choose(op: &Index, queries: &Tensor, keys: &Tensor, feeds: &mut [Feed]) -> Result<Tensor> {
    let heads = op.heads;
    let mut chosen = Vec::new();
    let mut row = 0;
    for feed in feeds {
        let position = feed.sequence.tokens().len();
        let count = feed.tokens.len();
        let store = feed.sequence.index_keys_mut(op.store);
        store.put(position, &keys.narrow(0, row, count)?)?;
        for first in (0..count).step_by(BAND_TOKENS) {
            let band = queries.narrow(0, row + first, BAND_TOKENS.min(count - first))?;
            for (position, scores) in (position + first..).zip(scores(heads, &band, position + first, store)?) {
                let whole = &scores[..scores.len().min((position + 1) / heads.group_tokens)];
                let mut groups: Vec<usize> = (0..whole.len()).collect();
                groups.sort_by(|&a, &b| whole[b].total_cmp(&whole[a]));
                groups.resize(heads.groups, 0);
                groups.sort_unstable();
                chosen.extend(groups.iter().map(|&group| group as f32));
            }
        }
        row += count;
    }
    Tensor::from_vec(chosen, ((), heads.groups), &Device::Cpu)
}

/// For each token from `position` on, those of the groups that are whole at the last. None, if that one sees all.
fn scores(heads: IndexHeads, queries: &Tensor, position: usize, store: &IndexKeys) -> Result<Vec<Vec<f32>>> {
    let tokens = queries.dim(0)?;
    let end = position + tokens;
    let groups = if heads.sees_all(end - 1) { 0 } else { end / heads.group_tokens };
    let queries = queries.reshape(((), heads.dim))?;
    let mut all = vec![Vec::new(); tokens];
    for first in (0..groups).step_by(TILE_GROUPS) {
        let products = queries.matmul(&store.held(first..groups.min(first + TILE_GROUPS))?.t()?)?;
        let tile = products.relu()?.reshape((tokens, heads.queries, ()))?.sum(1)?.to_vec2::<f32>()?;
        all.iter_mut().zip(tile).for_each(|(scores, more)| scores.extend(more));
    }
    Ok(all)
}
