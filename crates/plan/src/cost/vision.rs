//! What a model takes to be shown images. None of it is resident until the first one.

use std::sync::Arc;

use tare_formats::Spec;
use tare_images::MAX_FILE_BYTES;
use tare_models::{Tower, WeightId};

use crate::config::settings::Settings;
use crate::cost::scratch::{Needs, Scratch};
use crate::steps::{Fusion, Steps};

/// A tower's steps, whatever the settings.
#[derive(Debug)]
pub struct TowerSteps {
    pub spec: Spec,
    pub steps: Arc<Steps>,
    needs: Needs,
}

#[derive(Clone, Debug)]
pub struct VisionPlan {
    pub tower: Arc<TowerSteps>,
    /// The most that one image becomes.
    pub tokens: usize,
    /// The tokens of all the images whose rows are kept.
    pub kept_tokens: usize,
    /// The most rows of a decoder's pass.
    pass_rows: usize,
    threads: usize,
}

impl TowerSteps {
    pub(crate) fn of(model: &Spec) -> Option<Self> {
        let spec = model.tower().ok()?.clone();
        let steps = Steps::new(spec.description()?, &Fusion::ALL)?;
        Some(Self { needs: Needs::of(&steps, &spec), steps: Arc::new(steps), spec })
    }

    pub fn shape(&self) -> &Tower {
        self.steps.model.shape.tower.as_ref().expect("it is a tower")
    }

    pub fn matrices(&self) -> Vec<WeightId> {
        let weights = self.steps.model.weights.iter().enumerate();
        weights.filter(|(_, weight)| !weight.is_widened()).map(|(index, _)| WeightId(index)).collect()
    }
}

impl VisionPlan {
    /// `None` where the settings leave the tower out.
    pub(crate) fn new(tower: &Arc<TowerSteps>, settings: &Settings, pass_rows: usize) -> Option<Self> {
        let cutting = &tower.shape().cutting;
        let most = settings.image_tokens.min(settings.context_tokens).min(cutting.most_tokens());
        let tokens = most.max(cutting.least_tokens());
        // Room for every image that one pass reaches: two that it cuts, and those between them.
        let kept_tokens = 2 * tokens + pass_rows;
        (most > 0).then(|| Self { tower: tower.clone(), tokens, kept_tokens, pass_rows, threads: settings.threads })
    }

    /// The buffers of a pass over a view of so many tokens. They last only as long as one image is encoded.
    pub fn scratch(&self, view_tokens: usize) -> Scratch {
        let patches = view_tokens * self.tower.shape().group();
        let settings =
            Settings { context_tokens: patches, chunk_tokens: patches, threads: self.threads, ..Settings::default() };
        Scratch::new(&self.tower.needs, &settings)
    }

    /// Each part's name and bytes.
    pub fn parts(&self) -> [(&'static str, u64); 4] {
        let shape = self.tower.shape();
        let bytes = |values: usize| 4 * values as u64;
        let view_tokens = shape.cutting.most_view_tokens(self.tokens);
        let patches = bytes(view_tokens * shape.group() * shape.cutting.patch_values());
        let encoding = self.scratch(view_tokens).total_bytes() + patches + bytes(view_tokens * shape.out_width);
        // An image is decoded and scaled, and only then is the scratch allocated beside its pixels.
        let pixels = 2 * (self.tokens * shape.group() * shape.cutting.patch_values()) as u64;
        let vectors = bytes(self.tower.needs.vectors);
        let working = (shape.cutting.working_bytes(self.tokens) + vectors).max(encoding + pixels);
        let in_pass = self.pass_rows * (shape.token_values() + shape.out_width + 2);
        [
            ("tower", self.tower.spec.tensors.iter().map(|tensor| tensor.bytes).sum()),
            ("decoding or encoding", working),
            ("encoded rows", bytes(self.kept_tokens * shape.token_values() + in_pass)),
            ("image files", MAX_FILE_BYTES as u64),
        ]
    }

    pub fn total_bytes(&self) -> u64 {
        self.parts().iter().fold(0, |total, (_, bytes)| total.saturating_add(*bytes))
    }
}
