//! Storing a pass's index keys, and choosing the groups that each of its tokens attends to.

use tare_cpu::attention::{choose_groups, score_groups};
use tare_cpu::parts::{Bands, Grid};
use tare_cpu::thread_pool::Workers;
use tare_models::Index;

use super::buffers::take;
use crate::backend::Feed;

/// Groups that a thread scores at a time.
const GROUPS_A_PART: usize = 256;

/// `scores` has two words for each group of a full context.
pub(super) fn choose(
    workers: &mut Workers,
    op: &Index,
    feeds: &mut [Feed],
    [mut queries, mut keys, mut chosen]: [&mut [f32]; 3],
    scores: &mut [f32],
) {
    let isa = workers.isa;
    let heads = op.heads;
    for feed in feeds {
        let first = feed.sequence.tokens().len();
        let store = feed.sequence.index_keys_mut(op.store);
        store.append(isa, first, take(&mut keys, feed.tokens.len() * heads.dim));
        let stored = store.read();
        for position in first..first + feed.tokens.len() {
            let queries = &*take(&mut queries, heads.queries * heads.dim);
            let chosen = take(&mut chosen, heads.groups);
            if heads.sees_all(position) {
                continue;
            }
            let groups = (position + 1) / heads.group_tokens;
            let (scores, spare) = scores[..2 * groups].split_at_mut(groups);
            workers.for_each(Grid::new(scores, groups, GROUPS_A_PART, Bands::Every(1)), |mut tile, scratch| {
                let first = tile.columns().start;
                let place = |group| stored.place(first + group);
                score_groups(isa, queries, heads.dim, &stored.rows(), place, tile.row(0), scratch);
            });
            choose_groups(scores, spare, chosen);
        }
    }
}
