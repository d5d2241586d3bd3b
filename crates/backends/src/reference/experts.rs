//! Choosing experts, and running the chosen ones.

use candle_core::{Device, Result, Tensor};
use candle_nn::ops::{sigmoid, softmax_last_dim};
use tare_models::{Experts, Gating, Router};

use super::products::Products;
use crate::model::Model;

/// The choice is made on the host, and stays there. An expert's number is exact as an f32.
pub(super) fn route(model: &Model, x: &Tensor, router: Router) -> Result<Tensor> {
    // Rounded scores would change the choice wherever two are close.
    let scores = Products::Exact.multiply(x, model.matrix(router.weight))?;
    let scores = router.bias.map_or(Ok(scores.clone()), |bias| scores.broadcast_add(model.vector(bias)))?;
    let mut choices = Vec::new();
    for shares in softmax_last_dim(&scores)?.to_vec2::<f32>()? {
        let mut chosen: Vec<usize> = (0..shares.len()).collect();
        chosen.sort_by(|&a, &b| shares[b].total_cmp(&shares[a]));
        chosen.truncate(router.active);
        let total = if router.normalize { chosen.iter().map(|&expert| shares[expert]).sum() } else { 1.0 };
        choices.extend(chosen.iter().flat_map(|&expert| [expert as f32, shares[expert] / total]));
    }
    Tensor::from_vec(choices, ((), 2 * router.active), &Device::Cpu)
}

/// Rows are sorted by expert, so that each expert multiplies once.
pub(super) fn mix(model: &Model, products: Products, x: &Tensor, choices: &Tensor, stacks: Experts) -> Result<Tensor> {
    let tokens = x.dim(0)?;
    let active = choices.dim(1)? / 2;
    let pairs = choices.flatten_all()?.to_vec1::<f32>()?;
    let (experts, weights): (Vec<usize>, Vec<f32>) = pairs.chunks(2).map(|pair| (pair[0] as usize, pair[1])).unzip();

    let mut sorted: Vec<usize> = (0..experts.len()).collect();
    sorted.sort_by_key(|&choice| experts[choice]);
    let mut places = vec![0; sorted.len()];
    sorted.iter().zip(0u32..).for_each(|(&choice, place)| places[choice] = place);
    let rows = Tensor::from_iter(sorted.iter().map(|choice| (choice / active) as u32), x.device())?;
    let inputs = x.index_select(&rows, 0)?;

    let results = sorted.chunk_by(|&a, &b| experts[a] == experts[b]).map(|own| {
        let expert = experts[own[0]];
        let [gate, up, down] = [0, 1, 2].map(|matrix| {
            move |x: &Tensor| {
                let y = products.multiply(x, &model.stack([stacks.gate, stacks.up, stacks.down][matrix])[expert])?;
                stacks
                    .biases
                    .map_or(Ok(y.clone()), |biases| y.broadcast_add(&model.vector(biases[matrix]).get(expert)?))
            }
        });
        let x = inputs.narrow(0, places[own[0]] as usize, own.len())?;
        down(&gated(stacks.gating, gate(&x)?, up(&x)?)?)
    });
    let results = Tensor::cat(&results.collect::<Result<Vec<_>>>()?, 0)?;
    let results = results.index_select(&Tensor::new(&places[..], x.device())?, 0)?;
    let weights = Tensor::from_vec(weights, (tokens, 1, active), x.device())?;
    weights.matmul(&results.reshape((tokens, active, ()))?)?.squeeze(1)
}

fn gated(gating: Gating, gate: Tensor, up: Tensor) -> Result<Tensor> {
    let Gating::Clamped { slope, limit } = gating else { return gate.silu()? * up };
    let gate = gate.minimum(limit)?;
    (sigmoid(&(&gate * f64::from(slope))?)? * gate)? * (up.clamp(-limit, limit)? + 1.0)?
}
