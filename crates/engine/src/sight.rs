//! Turns the images in a pass into rows: loads the tower for the first, and keeps what it made of the latest.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use candle_core::Device;
use tare_backends::{Backend, Cpu, Feed, ImageRows, Model, Products, Reference, Runner, Threads};
use tare_cpu::Isa;
use tare_formats::Weights;
use tare_images::{Image, Layout};
use tare_models::Patches;
use tare_models::image_ids::{ImageSpan, is_image};
use tare_plan::{Backing, VisionPlan};

use crate::error::{Error, Result};
use crate::packing::{Arrival, Packing};

pub(crate) struct Sight {
    plan: VisionPlan,
    /// `None` for the reference kernel.
    isa: Option<Isa>,
    threads: Threads,
    weights: Weights,
    model: Option<Arc<Model>>,
    /// The least recently used first.
    kept: VecDeque<Encoded>,
    pub images_encoded: u64,
    /// In the tower's passes.
    pub time: Duration,
}

struct Encoded {
    hash: u128,
    layout: Layout,
    salt: Option<Arc<str>>,
    /// Each view's in turn.
    rows: Vec<f32>,
}

impl Sight {
    /// Opens the tower's files, and reads nothing of them.
    pub fn new(plan: VisionPlan, backing: Backing, isa: Option<Isa>, threads: Threads) -> Result<Self> {
        let spec = &plan.tower.spec;
        let weights = if backing == Backing::Random { Weights::random(spec)? } else { Weights::map(spec)? };
        Ok(Self {
            plan,
            isa,
            threads,
            weights,
            model: None,
            kept: VecDeque::new(),
            images_encoded: 0,
            time: Duration::ZERO,
        })
    }

    /// Decodes and encodes the largest image beside the tower's weights, to measure that.
    pub fn fill(&mut self) -> Result<()> {
        self.model()?;
        let image = Image::largest()?;
        let layout = self.plan.tower.shape().cutting.layout(image.size(), self.plan.tokens);
        self.rows_of(&ImageSpan::new(0, image, layout, 0, 0)).map(drop)
    }

    /// Sets `out` to the rows of the images that the feeds reach. Each of their ids must be of one of its sequence's images.
    pub fn gather(&mut self, feeds: &[Feed], out: &mut ImageRows) -> Result<()> {
        let width = self.plan.tower.shape().token_values();
        let mut first_row = 0;
        out.clear();
        for Feed { sequence, tokens } in feeds {
            let held = sequence.tokens().len();
            for span in sequence.images() {
                let places = span.places();
                let fed = places.start.max(held)..places.end.min(held + tokens.len());
                let skipped = fed.start - places.start;
                if fed.is_empty()
                    || !span.ids().skip(skipped).zip(&tokens[fed.start - held..]).all(|(it, id)| it == *id)
                {
                    continue;
                }
                let first = span.view * places.len() + skipped;
                out.values.reserve_exact(fed.len() * width);
                out.values.extend(&self.rows_of(span)?[first * width..][..fed.len() * width]);
                out.rows.extend(fed.map(|place| first_row + place - held));
            }
            first_row += tokens.len();
        }
        let image_ids = feeds.iter().flat_map(|feed| feed.tokens).filter(|&&id| is_image(id)).count();
        if image_ids == out.rows.len() { Ok(()) } else { Err(Error::ImageNotGiven) }
    }

    /// The rows of all the image's views.
    pub fn rows_of(&mut self, ImageSpan { image, layout, salt, .. }: &ImageSpan) -> Result<&[f32]> {
        let is_same = |kept: &Encoded| kept.hash == image.hash() && kept.layout == *layout && kept.salt == *salt;
        let place = self.kept.iter().position(is_same);
        let encoded = match place.and_then(|place| self.kept.remove(place)) {
            Some(encoded) => encoded,
            None if layout.tokens() > self.plan.tokens => {
                return Err(Error::ImageTooLarge { tokens: layout.tokens(), most_tokens: self.plan.tokens });
            }
            None => {
                while self.kept_tokens() + layout.tokens() > self.plan.kept_tokens {
                    self.kept.pop_front();
                }
                let rows = self.encode(image, *layout);
                tare_heap::give_back();
                Encoded { hash: image.hash(), layout: *layout, salt: salt.clone(), rows: rows? }
            }
        };
        self.kept.push_back(encoded);
        Ok(&self.kept[self.kept.len() - 1].rows)
    }

    fn kept_tokens(&self) -> usize {
        self.kept.iter().map(|kept| kept.layout.tokens()).sum()
    }

    fn encode(&mut self, image: &Image, layout: Layout) -> Result<Vec<f32>> {
        let tower = self.plan.tower.clone();
        let cutting = &tower.shape().cutting;
        let views = cutting.cut(image, layout)?;
        tare_heap::give_back();

        let model = self.model()?;
        let started = Instant::now();
        let view_tokens = layout.rows * layout.columns;
        let backend: Box<dyn Backend> = match self.isa {
            Some(isa) => Box::new(Cpu::new(model, isa, &self.plan.scratch(view_tokens), self.threads.clone())?),
            None => Box::new(Reference::new(model, &Device::Cpu, Products::Exact)),
        };
        let mut runner = Runner::new(tower.steps.clone(), backend);
        let merge = cutting.merge;
        let patches = Patches { rows: layout.rows * merge, columns: layout.columns * merge, merge };
        let mut given = vec![0.0; patches.count() * cutting.patch_values()];
        let view_values = view_tokens * tower.shape().token_values();
        let mut rows = vec![0.0; layout.views() * view_values];
        for (view, out) in rows.chunks_exact_mut(view_values).enumerate() {
            views.patches(view, &mut given);
            runner.pass_patches(patches, &given, out)?;
        }
        self.images_encoded += 1;
        self.time += started.elapsed();
        Ok(rows)
    }

    /// Its weights are read into the process's own memory, so no later change to their file matters.
    fn model(&mut self) -> Result<Arc<Model>> {
        if let Some(model) = &self.model {
            return Ok(model.clone());
        }
        let tower = &self.plan.tower;
        let arrival = Arrival::of(true, self.isa.is_some());
        let weights = arrival.ready(&self.weights, |_| true)?;
        let model = Arc::new(arrival.model(&tower.steps, &weights)?);
        if let Some(isa) = self.isa {
            Packing::default().add(arrival, &model, &tower.matrices(), isa, &self.threads)?;
        }
        Ok(self.model.insert(model).clone())
    }
}
