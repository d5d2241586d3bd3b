//! Keeps threads and their rows together, on a machine with several memory nodes.
//!
//! Threads start on equal runs of a product's rows, in the order of their numbers. So the first threads are held on the first
//! node, which gets the first rows of every product, and so on. Nothing depends on this but speed, so a refusal is passed over.

use std::collections::HashMap;
use std::ops::Range;

use tare_models::WeightId;
use tare_plan::steps::Work;
use tare_system::Node;

use crate::model::Model;

/// A huge page lies on one node.
const PAGE_BYTES: usize = 2 << 20;

/// The nodes that a thread pool is spread over: none, or several.
pub(crate) struct Nodes(Vec<Node>);

impl Nodes {
    pub fn for_threads(threads: usize) -> Self {
        let all = Node::all();
        // Each takes an equal share of the threads, so it must have the processors for that.
        let has_room = all.iter().all(|node| node.processors.len() * all.len() >= threads);
        Self(if (2..=threads).contains(&all.len()) && has_room { all } else { Vec::new() })
    }

    /// Call it on the member's own thread.
    pub fn hold(&self, member: usize, members: usize) {
        if let Some(node) = self.0.get(member * self.0.len() / members) {
            let _ = node.hold_thread();
        }
    }

    /// `weights` are in the order of their addresses, and nothing has been written there yet. A weight with experts is taken as
    /// one matrix, since threads go through the chosen ones in order too.
    pub fn place(&self, model: &Model, weights: &[(WeightId, Range<usize>)]) {
        if self.0.is_empty() {
            return;
        }
        let rows = |id: WeightId| model.stack(id).iter().map(|matrix| matrix.rows()).sum::<usize>() as f64;
        // Projections are one product, with the rows of each after those of the one before.
        let mut shares = HashMap::new();
        for step in &model.steps.list {
            if let Work::Project { products, .. } = step.work {
                let all: f64 = products.all().iter().map(|linear| rows(linear.weight)).sum();
                let mut done = 0.0;
                for linear in products.all() {
                    shares.insert(linear.weight, done / all..(done + rows(linear.weight)) / all);
                    done += rows(linear.weight);
                }
            }
        }
        let shared =
            weights.iter().map(|(id, addresses)| (addresses.clone(), shares.get(id).cloned().unwrap_or(0.0..1.0)));
        for (node, addresses) in runs(shared, self.0.len()) {
            let _ = self.0[node].prefer_for(addresses);
        }
    }
}

/// Gives each whole page to the node that reads its middle. A matrix comes with the share of its product's rows that it has.
fn runs(matrices: impl Iterator<Item = (Range<usize>, Range<f64>)>, nodes: usize) -> Vec<(usize, Range<usize>)> {
    let matrices = Vec::from_iter(matrices);
    let (Some((first, _)), Some((last, _))) = (matrices.first(), matrices.last()) else { return Vec::new() };
    let mut runs: Vec<(usize, Range<usize>)> = Vec::new();
    for page in first.start.div_ceil(PAGE_BYTES)..last.end / PAGE_BYTES {
        let middle = page * PAGE_BYTES + PAGE_BYTES / 2;
        let (addresses, share) = &matrices[matrices.partition_point(|(addresses, _)| addresses.end <= middle)];
        let within = (middle - addresses.start) as f64 / addresses.len() as f64;
        let node = (((share.start + within * (share.end - share.start)) * nodes as f64) as usize).min(nodes - 1);
        match runs.last_mut() {
            Some((last_node, run)) if *last_node == node => run.end += PAGE_BYTES,
            _ => runs.push((node, page * PAGE_BYTES..(page + 1) * PAGE_BYTES)),
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_node_gets_its_share_of_every_product_in_whole_pages() {
        let pages = |range: Range<usize>| range.start * PAGE_BYTES..range.end * PAGE_BYTES;
        // Keys and queries, which are one product, lie in another order than they are multiplied. Then comes a matrix by itself.
        let matrices = [
            (pages(0..3).end - 2 * PAGE_BYTES - 5..pages(0..3).end, 0.75..1.0),
            (pages(3..9), 0.0..0.75),
            (pages(9..13).start..pages(9..13).end + 5, 0.0..1.0),
        ];
        let wanted = [(1, 1..3), (0, 3..7), (1, 7..9), (0, 9..11), (1, 11..13)];
        assert_eq!(runs(matrices.into_iter(), 2), wanted.map(|(node, run)| (node, pages(run))));
    }
}
