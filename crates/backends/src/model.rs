//! A model's steps with its weights. They never change, so back ends and threads share them.

use std::collections::BTreeSet;
use std::sync::Arc;

use candle_core::{Device, Tensor};
use tare_cuda::Driver;
use tare_formats::{Role, Stored, Table, Weights};
use tare_models::{Attention, Op, Program, Weight, WeightId};
use tare_plan::Placement;
use tare_plan::steps::Steps;
use tare_quant::BlockType;
use tare_quant::tiers::Pairs;

use crate::matrix::Matrix;
use crate::rotary::Rotary;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Formats(#[from] tare_formats::Error),
    #[error(transparent)]
    Tensor(#[from] candle_core::Error),
}

/// Clones share the weights.
#[derive(Clone)]
pub struct Model {
    pub(crate) steps: Arc<Steps>,
    /// By [`WeightId`].
    weights: Vec<Arc<Loaded>>,
    /// The types among each weight's matrices, once each.
    kinds: Vec<Vec<BlockType>>,
    /// A GPU's own copy of an embedding that is also the head. The table itself stays in main memory.
    tied_head: Option<Arc<Matrix>>,
    pub(crate) rotaries: Vec<Rotary>,
}

enum Loaded {
    /// Widened to f32. A convolution's taps are `(taps, channels)`.
    Vector(Tensor),
    /// One, or one for each expert; none for a weight that text never reaches.
    Matrices(Vec<Matrix>),
    Table(Table),
}

impl Loaded {
    /// None for a vector or a table.
    fn matrices(&self) -> &[Matrix] {
        match self {
            Self::Vector(_) | Self::Table(_) => &[],
            Self::Matrices(matrices) => matrices,
        }
    }

    fn kinds(&self) -> Vec<BlockType> {
        Vec::from_iter(BTreeSet::from_iter(self.matrices().iter().map(Matrix::kind)))
    }
}

/// Where a weight goes.
#[derive(Clone, Copy)]
enum Home<'a> {
    Mapped,
    /// Mapped, and read in now.
    Resident,
    /// With no driver, Candle's CPU device.
    Device(Option<&'a Arc<dyn Driver>>),
}

impl Model {
    /// Leaves every matrix in its mapped file, and reads none.
    pub fn new(steps: Arc<Steps>, weights: &Weights) -> Result<Self, LoadError> {
        let homes = vec![Home::Mapped; steps.model.weights.len()];
        Self::load(steps, weights, &homes, None)
    }

    /// Copies to the driver's device the head and the weights of each offloaded step, and makes the rest resident if
    /// `populates`.
    pub fn offloaded(
        steps: Arc<Steps>,
        weights: &Weights,
        placement: Placement,
        driver: Option<&Arc<dyn Driver>>,
        populates: bool,
    ) -> Result<Self, LoadError> {
        let program = steps.program();
        let mut homes = vec![if populates { Home::Resident } else { Home::Mapped }; steps.model.weights.len()];
        steps.offloaded_weights(placement).into_iter().for_each(|id| homes[id.0] = Home::Device(driver));
        let mut tied_head = None;
        for node in &program.nodes {
            let Op::Embed(table) = node.op else { continue };
            homes[table.0] = Home::Mapped;
            if table == program.head().weight {
                tied_head = Some(Arc::new(Matrix::on(weights.stored(steps.model.weight(table), 0)?, driver)?));
            }
        }
        Self::load(steps, weights, &homes, tied_head)
    }

    fn load(
        steps: Arc<Steps>,
        files: &Weights,
        homes: &[Home],
        tied_head: Option<Arc<Matrix>>,
    ) -> Result<Self, LoadError> {
        let weights =
            steps.model.weights.iter().zip(homes).map(|(weight, &home)| load(weight, files, home).map(Arc::new));
        let weights: Vec<_> = weights.collect::<Result<_, _>>()?;
        let kinds = weights.iter().map(|weight| weight.kinds()).collect();
        let mut model = Self { steps: steps.clone(), weights, kinds, tied_head, rotaries: Vec::new() };
        for rotary in &steps.program().rotaries {
            let divisors = rotary.divisors.map(|id| model.vector(id).to_vec1()).transpose()?.unwrap_or_default();
            model.rotaries.push(Rotary::new(rotary, &divisors));
        }
        Ok(model)
    }

    /// Takes from `other` the matrices that both have and that it packs, such as the head of a prediction layer's model.
    pub fn sharing_with(mut self, other: &Self) -> Self {
        let is_same = |own: &Loaded, others: &Loaded| match (own.matrices(), others.matrices()) {
            ([own], [others]) => others.has_copy() && own.stored().place() == others.stored().place(),
            _ => false,
        };
        for own in &mut self.weights {
            if let Some(shared) = other.weights.iter().find(|others| is_same(own, others)) {
                *own = shared.clone();
            }
        }
        self
    }

    /// The same model, but for one vector, which is `factor` times as large.
    pub(crate) fn with_scaled(&self, vector: WeightId, factor: f32) -> candle_core::Result<Self> {
        let mut model = self.clone();
        model.weights[vector.0] = Arc::new(Loaded::Vector((self.vector(vector) * f64::from(factor))?));
        Ok(model)
    }

    /// The bytes of the matrices on a device, read from their tensors.
    pub fn resident_bytes(&self) -> u64 {
        self.resident_matrices().map(|(_, resident)| resident.bytes() as u64).sum()
    }

    /// Each with its copy on the device.
    pub(crate) fn resident_matrices(&self) -> impl Iterator<Item = (&Matrix, &tare_cuda::Matrix)> {
        let matrices = self.weights.iter().flat_map(|weight| weight.matrices());
        matrices.chain(self.tied_head.as_deref()).filter_map(|matrix| Some((matrix, matrix.resident()?)))
    }

    pub(crate) fn program(&self) -> &Program {
        self.steps.program()
    }

    pub(crate) fn vector(&self, id: WeightId) -> &Tensor {
        let Loaded::Vector(vector) = &*self.weights[id.0] else { unreachable!("the program declares a vector") };
        vector
    }

    pub(crate) fn matrix(&self, id: WeightId) -> &Matrix {
        &self.stack(id)[0]
    }

    /// A matrix for each expert.
    pub(crate) fn stack(&self, id: WeightId) -> &[Matrix] {
        let Loaded::Matrices(matrices) = &*self.weights[id.0] else { unreachable!("the program declares a matrix") };
        matrices
    }

    pub(crate) fn kinds(&self, id: WeightId) -> &[BlockType] {
        &self.kinds[id.0]
    }

    pub(crate) fn table(&self, id: WeightId) -> &Table {
        let Loaded::Table(table) = &*self.weights[id.0] else { unreachable!("the program declares a table") };
        table
    }

    pub(crate) fn head(&self) -> &Matrix {
        self.tied_head.as_deref().unwrap_or_else(|| self.matrix(self.program().head().weight))
    }

    /// How the keys of an attention were turned.
    pub(crate) fn pairs(&self, attention: &Attention) -> Pairs {
        match self.program().node(attention.keys).op {
            Op::Rotate(_, rotary) => self.rotaries[rotary].pairs(),
            _ => Pairs::default(),
        }
    }
}

fn widened(weight: &Weight, files: &Weights) -> Result<Tensor, LoadError> {
    let stored = files.stored(weight, 0)?.copied()?;
    let mut values = vec![0.0; weight.rows() * weight.columns()];
    values.chunks_exact_mut(weight.columns()).enumerate().for_each(|(row, out)| stored.decode_row(row, out));
    files.change(weight).apply(&mut values);
    let values = Tensor::from_vec(values, (weight.rows(), weight.columns()), &Device::Cpu)?;
    Ok(match weight.shape.len() {
        1 => values.flatten_all()?,
        _ if weight.is_taps() => values.t()?.force_contiguous()?,
        _ => values,
    })
}

fn load(weight: &Weight, files: &Weights, home: Home) -> Result<Loaded, LoadError> {
    if weight.role == Role::Lookup {
        return Ok(Loaded::Table(files.table(weight)?));
    } else if !weight.role.is_resident() {
        return Ok(Loaded::Matrices(Vec::new()));
    } else if weight.is_widened() {
        let values = widened(weight, files)?;
        let device = if let Home::Device(Some(driver)) = home { driver.device() } else { &Device::Cpu };
        return Ok(Loaded::Vector(values.to_device(device)?));
    }
    let place = |stored: Stored| match home {
        Home::Device(driver) => Matrix::on(stored, driver),
        Home::Resident => {
            stored.populate();
            Ok(Matrix::new(stored))
        }
        Home::Mapped => Ok(Matrix::new(stored)),
    };
    let matrices = (0..weight.experts().unwrap_or(1)).map(|expert| Ok(place(files.stored(weight, expert)?)?));
    matrices.collect::<Result<_, LoadError>>().map(Loaded::Matrices)
}
