//! A loaded model with its back end, and the passes that it makes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tare_backends::{ExpertReads, Feed, Keep, Model, Profile, Runner, SharedThreads, Threads};
use tare_cpu::Isa;
use tare_cpu::elementwise::all_finite;
use tare_cuda::Driver;
use tare_formats::Weights;
use tare_models::Memory;
use tare_models::image_ids::{ImageSpan, is_image};
use tare_plan::{CacheDir, CacheType, Pack, Plan};
use tare_state::{Pool, Sequence};

use crate::backend::{self, Loaded, TrimOnDrop, explained};
use crate::device::{Device, Kernel};
use crate::disk::{self, DiskCache};
use crate::error::{Error, Result};
use crate::model_files::ModelFiles;
use crate::packing::Packing;
use crate::sight::Sight;
use crate::speculation::{Host, Speculator};

static ENGINES_LOADED: AtomicU64 = AtomicU64::new(0);

pub struct Engine {
    /// Marks its sequences. No other engine of the process has it.
    id: u64,
    pub(crate) plan: Plan,
    kernel: Kernel,
    device: Device,
    /// Where the plan's GPU part is.
    gpu: Option<candle_core::Device>,
    fallback: Option<String>,
    model: Arc<Model>,
    files: Arc<ModelFiles>,
    pub(crate) packing: Packing,
    pub(crate) runner: Runner,
    /// Those of the CPU's kernels, or else just the caller.
    pub(crate) threads: Threads,
    pub(crate) logits: Vec<f32>,
    /// The states of the last pass's rows, where they were asked for.
    pub(crate) states: Vec<f32>,
    rank_direction: Option<Vec<f32>>,
    pub(crate) disk: Option<DiskCache>,
    pub(crate) speculator: Option<Speculator>,
    pub(crate) sight: Option<Sight>,
    /// A reply's next token, and the guesses after it.
    pub(crate) row: Vec<u32>,
    /// The rows of the last pass that come before the first whose logits are wanted.
    pub(crate) skipped_rows: usize,
    /// Last, so that it is dropped after every tensor.
    _trim: TrimOnDrop,
}

impl Engine {
    /// Allocates what the plan lists, except caches. `driver` runs its GPU part.
    #[doc(hidden)]
    pub fn from_plan(plan: Plan, weights: &Weights, kernel: Kernel, driver: Option<Box<dyn Driver>>) -> Result<Self> {
        Self::on_threads(plan, weights, kernel, driver, &SharedThreads::default())
    }

    pub(crate) fn on_threads(
        plan: Plan,
        weights: &Weights,
        kernel: Kernel,
        driver: Option<Box<dyn Driver>>,
        shared: &SharedThreads,
    ) -> Result<Self> {
        plan.spec().check_runs()?;
        let driver: Option<Arc<dyn Driver>> = driver.map(Arc::from);
        let trim = TrimOnDrop(driver.clone());
        let device = match driver.as_ref().map(|driver| driver.device().location()) {
            Some(candle_core::DeviceLocation::Cuda { gpu_id }) => Device::Cuda(gpu_id),
            _ => Device::Cpu,
        };
        let arrival = backend::arrival(&plan, weights, kernel);
        let has_files = weights.is_mapped() || plan.spec().is_quantized_on_load();
        let files = if has_files { ModelFiles::watch(plan.spec(), arrival.maps())? } else { ModelFiles::default() };
        let weights = &if plan.stream().is_some() { weights.with_direct_reads()? } else { weights.clone() };
        let residency = plan.residency();
        let weights = &arrival.ready(weights, move |tensor| residency(tensor).is_in_main_memory())?;
        let loaded = match &plan.gpu {
            Some(gpu) => backend::on_gpu(&plan, gpu, weights, arrival, kernel, driver, shared),
            None => backend::on_host(&plan, weights, arrival, kernel, shared),
        };
        let Loaded { model, backend, kernel, gpu, fallback, threads } =
            loaded.map_err(|error| explained(&plan, error))?;
        let isa = kernel.isa()?.unwrap_or_else(Isa::best);
        let mut packing = Packing::new((plan.settings.pack == Pack::Auto).then(|| plan.total_bytes()));
        if let Some(threads) = &threads {
            packing.add(arrival, &model, &plan.packed_weights(), isa, threads)?;
        }
        let shared_threads = threads.clone().map_or_else(|| Threads::start(1), Ok)?;
        let sight = match plan.vision() {
            Some(vision) => {
                let isa = (kernel != Kernel::Reference).then_some(isa);
                Some(Sight::new(vision.clone(), plan.settings.backing, isa, shared.get(plan.settings.threads)?)?)
            }
            None => None,
        };
        let draft = plan.draft();
        let speculator = Speculator::load(draft, Host { model: &model, weights, arrival, isa, threads }, &mut packing)?;
        let row = Vec::with_capacity(draft.tokens + 1);
        let states = Vec::with_capacity(draft.drafter().map_or(0, |drafter| drafter.state_words[0]));
        let runner = Runner::new(plan.steps().clone(), backend);
        let logits = vec![0.0; plan.scratch.logits];
        let id = ENGINES_LOADED.fetch_add(1, Ordering::Relaxed);
        Ok(Self {
            id,
            plan,
            kernel,
            device,
            gpu,
            fallback,
            model,
            files: Arc::new(files),
            packing,
            runner,
            threads: shared_threads,
            logits,
            states,
            rank_direction: weights.rank_direction()?,
            disk: None,
            speculator,
            sight,
            row,
            skipped_rows: 0,
            _trim: trim,
        })
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The logits in a row.
    pub fn vocab(&self) -> usize {
        self.plan.steps().model.shape.vocab
    }

    /// The values in a state, as [`crate::Output::State`] gives one.
    pub fn hidden(&self) -> usize {
        self.plan.steps().model.shape.hidden
    }

    /// For a reranker with a head of two rows: its product with a state is the logit of "yes" less that of "no".
    pub fn rank_direction(&self) -> Option<&[f32]> {
        self.rank_direction.as_deref()
    }

    /// The kernel in use; never [`Kernel::Auto`].
    pub fn kernel(&self) -> Kernel {
        self.kernel
    }

    pub fn device(&self) -> Device {
        self.device
    }

    /// Why a GPU is on the portable path when that was not asked for.
    pub fn fallback(&self) -> Option<&str> {
        self.fallback.as_deref()
    }

    /// The bytes of the matrices on the GPU, read from their tensors.
    pub fn gpu_weights_bytes(&self) -> u64 {
        self.model.resident_bytes()
    }

    /// The bytes of the weights that have been packed so far.
    pub fn packed_bytes(&self) -> u64 {
        self.packing.packed_bytes()
    }

    /// Packs weights for about this long, and returns whether any are left. Passes do this by themselves, so it is only for
    /// time that would be idle.
    pub fn pack_for(&mut self, time: Duration) -> Result<bool> {
        self.packing.work(Some(time))?;
        Ok(!self.packing.is_done())
    }

    /// Packs all the weights that are left, so that passes have their full speed from now on.
    pub fn finish_packing(&mut self) -> Result<()> {
        self.packing.work(None)
    }

    /// The bytes of the cache of streamed experts, read from its storage.
    pub fn expert_cache_bytes(&self) -> u64 {
        self.runner.expert_cache_bytes()
    }

    /// How many times the tower has run.
    pub fn images_encoded(&self) -> u64 {
        self.sight.as_ref().map_or(0, |sight| sight.images_encoded)
    }

    /// The time that it has taken so far.
    pub fn tower_time(&self) -> Duration {
        self.sight.as_ref().map_or(Duration::ZERO, |sight| sight.time)
    }

    /// Makes the memory of any tower resident, to measure it.
    #[doc(hidden)]
    pub fn fill_tower(&mut self) -> Result<()> {
        self.sight.iter_mut().try_for_each(Sight::fill)
    }

    /// What the tower makes of a prompt's image: for each token of each view, a row for each of the decoder's inlets.
    #[doc(hidden)]
    pub fn image_rows(&mut self, span: &ImageSpan) -> Result<&[f32]> {
        self.sight.as_mut().ok_or(Error::NoTower)?.rows_of(span)
    }

    /// What streamed experts have cost so far.
    pub fn expert_reads(&self) -> ExpertReads {
        let mut all = self.prompt_reads();
        all += self.reply_reads();
        all
    }

    /// Their part in passes that read a prompt.
    pub fn prompt_reads(&self) -> ExpertReads {
        self.runner.prompt_reads
    }

    /// Their part in passes that only add to replies.
    pub fn reply_reads(&self) -> ExpertReads {
        self.runner.reply_reads
    }

    /// What each layer remembers, and on which device.
    fn states(&self) -> impl Iterator<Item = (Memory, Option<&candle_core::Device>)> {
        let model = &self.plan.steps().model;
        let first = model.shape.layers.len() - self.plan.gpu.as_ref().map_or(0, |gpu| gpu.layers);
        model
            .states
            .iter()
            .map(move |state| (state.memory, if state.layer >= first { self.gpu.as_ref() } else { None }))
    }

    /// The time spent in each operation since this was last called. A GPU works while later operations are
    /// queued, so its time falls to whichever waits for it.
    pub fn take_profile(&mut self) -> Profile {
        self.runner.take_profile()
    }

    /// An empty sequence with the planned cache.
    pub fn sequence(&self) -> Result<Sequence> {
        self.sequence_as(self.plan.settings.cache_types())
    }

    /// An empty sequence of the planned capacity, with these types of keys and of values. The plan counts its bytes only if
    /// the types are among the settings' `other_caches`.
    pub fn sequence_as(&self, types: [CacheType; 2]) -> Result<Sequence> {
        let sequence = Sequence::new(self.states(), &self.plan.settings.clone().with_cache(types));
        let mut sequence = sequence.map_err(|error| explained(&self.plan, error))?;
        self.claim(&mut sequence)?;
        Ok(sequence)
    }

    /// The plan's pool, and a sequence in it for each slot. A plan that had a cache for each slot now has a pool of that size.
    pub(crate) fn pool(&mut self) -> Result<(Pool, Vec<Sequence>)> {
        if self.plan.pool().is_none() {
            self.plan = self.plan.changed(|settings| settings.is_pooled = true)?;
        }
        let planned = self.plan.pool().expect("it is pooled");
        let made = Pool::new(self.states(), &self.plan.settings, planned);
        let (pool, mut sequences) = made.map_err(|error| explained(&self.plan, error))?;
        sequences.iter_mut().try_for_each(|sequence| self.claim(sequence))?;
        Ok((pool, sequences))
    }

    /// Starts to keep prefixes on disk. It reads all of the model's files once.
    pub(crate) fn open_disk(&mut self, CacheDir { folder, limit_bytes }: &CacheDir) -> Result<()> {
        let layout = disk::layout(&self.plan, self.kernel);
        self.disk = Some(DiskCache::open(folder, *limit_bytes, self.files.clone(), &layout)?);
        Ok(())
    }

    /// Appends `tokens` a chunk at a time, and returns the last one's logits.
    pub fn feed(&mut self, sequence: &mut Sequence, tokens: &[u32]) -> Result<&mut [f32]> {
        self.check(sequence, tokens)?;
        self.read(sequence, tokens)?;
        self.logits(0, 1)
    }

    /// A chunk at a time, and stopping wherever the sequence is to take a snapshot.
    fn read(&mut self, sequence: &mut Sequence, mut unread: &[u32]) -> Result<()> {
        while !unread.is_empty() {
            let to_fork = sequence.next_fork().map_or(usize::MAX, |fork| fork - sequence.tokens().len());
            let tokens;
            (tokens, unread) = unread.split_at(unread.len().min(self.plan.pass_tokens()).min(to_fork));
            self.forward(&mut [Feed { sequence, tokens }], Keep::Last)?;
        }
        Ok(())
    }

    /// Appends `tokens`, and hands `sink` the logits of each in turn.
    pub fn feed_all(
        &mut self,
        sequence: &mut Sequence,
        tokens: &[u32],
        sink: &mut dyn FnMut(&[f32]) -> std::io::Result<()>,
    ) -> Result<()> {
        self.check(sequence, tokens)?;
        let vocab = self.vocab();
        let most = self.plan.scratch.logit_rows;
        for tokens in tokens.chunks(self.plan.pass_tokens()) {
            self.forward(&mut [Feed { sequence, tokens }], Keep::All)?;
            for first in (0..tokens.len()).step_by(most) {
                self.logits(first, most.min(tokens.len() - first))?.chunks_exact(vocab).try_for_each(&mut *sink)?;
            }
        }
        Ok(())
    }

    /// Advances several sequences in one pass over the weights, and returns a row of logits for each.
    /// The plan's scratch limits a step to `rows` tokens in `logit_rows` feeds.
    pub fn step(&mut self, feeds: &mut [Feed]) -> Result<&mut [f32]> {
        self.advance(feeds)?;
        self.logits(0, feeds.len())
    }

    /// As [`Self::step`], but a row that is not finite fails its own feed and no other.
    pub fn step_apart(&mut self, feeds: &mut [Feed]) -> Result<impl Iterator<Item = Result<&mut [f32]>> + use<'_>> {
        self.advance(feeds)?;
        let values = self.project(0, feeds.len())?;
        let vocab = self.vocab();
        Ok(self.logits[..values].chunks_exact_mut(vocab).map(|row| finite(&self.plan, row)))
    }

    /// The same, but a feed that wants its state gets that in place of logits.
    pub(crate) fn step_for<'a>(
        &'a mut self,
        feeds: &mut [Feed],
        wants_state: &'a [bool],
    ) -> Result<impl Iterator<Item = Result<&'a mut [f32]>> + use<'a>> {
        self.advance(feeds)?;
        if wants_state.contains(&true) {
            self.runner.states(&self.model, &mut self.states).map_err(|error| explained(&self.plan, error))?;
            self.states.drain(..self.skipped_rows * self.hidden());
            self.packing.after_pass();
            self.files.check()?;
        }
        if wants_state.contains(&false) {
            self.project(0, feeds.len())?;
        }
        let shape = &self.plan.steps().model.shape;
        let mut states = self.states.chunks_exact_mut(shape.hidden);
        let mut rows = Vec::new();
        for (logits, &wants_state) in self.logits.chunks_exact_mut(shape.vocab).zip(wants_state) {
            rows.push(match states.next() {
                Some(state) if wants_state => Ok(state),
                _ => Ok(logits),
            });
        }
        let plan = &self.plan;
        self.threads.for_each(&mut rows, |row| {
            if let Ok(values) = row {
                *row = finite(plan, std::mem::take(values));
            }
        });
        Ok(rows.into_iter())
    }

    fn advance(&mut self, feeds: &mut [Feed]) -> Result<()> {
        let tokens = feeds.iter().map(|feed| feed.tokens.len()).sum();
        let most_tokens = self.plan.scratch.rows;
        let most_feeds = self.plan.scratch.logit_rows;
        feeds.iter_mut().try_for_each(|feed| self.check(feed.sequence, feed.tokens))?;
        if feeds.is_empty() {
            return Ok(());
        } else if tokens > most_tokens || feeds.len() > most_feeds {
            return Err(Error::StepTooLarge { tokens, feeds: feeds.len(), most_tokens, most_feeds });
        }
        self.forward(feeds, Keep::Last)
    }

    fn forward(&mut self, feeds: &mut [Feed], keep: Keep) -> Result<()> {
        // Reading a mapped file that has been shortened would end the process.
        self.files.check()?;
        self.packing.before_pass()?;
        feeds.iter_mut().try_for_each(|feed| self.resume(feed.sequence))?;
        self.gather_images(feeds)?;
        // A prediction layer follows a conversation that has the pass to itself.
        let is_followed = keep == Keep::Last && feeds.len() == 1 && self.reads_states();
        self.skipped_rows = if is_followed { feeds[0].tokens.len() - 1 } else { 0 };
        let passed = self.runner.pass(feeds, if is_followed { Keep::AllAndLast } else { keep });
        let saved = passed.and_then(|()| feeds.iter_mut().try_for_each(|feed| feed.sequence.snapshot_if_at_fork()));
        saved.map_err(|error| explained(&self.plan, error))?;
        if is_followed {
            self.read_states()?;
            self.show_states(feeds[0].sequence)?;
        }
        Ok(())
    }

    /// Lets a damaged image fail its own feed, before that shares a pass.
    pub(crate) fn encode_ahead(&mut self, feed: &Feed) -> Result<()> {
        let gathered = self.gather_images(std::slice::from_ref(feed));
        self.runner.images.clear();
        gathered
    }

    /// Gives the runner the rows of the next pass's images.
    fn gather_images(&mut self, feeds: &[Feed]) -> Result<()> {
        let Some(sight) = &mut self.sight else { return Ok(()) };
        let gathered = sight.gather(feeds, &mut self.runner.images);
        if gathered.is_err() {
            self.runner.images.clear();
        }
        gathered
    }

    fn reads_states(&self) -> bool {
        self.speculator.as_ref().is_some_and(Speculator::reads_states)
    }

    /// Takes the last pass's states, if a prediction layer needs them.
    pub(crate) fn read_states(&mut self) -> Result<()> {
        let read = if self.reads_states() { self.runner.states(&self.model, &mut self.states) } else { Ok(()) };
        read.map_err(|error| explained(&self.plan, error))
    }

    /// Gives the prediction layer the last pass's states, as those of the sequence's last tokens.
    pub(crate) fn show_states(&mut self, sequence: &Sequence) -> Result<()> {
        if let Some(speculator) = &mut self.speculator {
            speculator.follow(sequence.tokens(), &self.states)?;
        }
        Ok(())
    }

    /// Reads some of a sequence's tokens again, if a cut went further back than its state does. Every feed starts with this.
    pub fn resume(&mut self, sequence: &mut Sequence) -> Result<()> {
        if sequence.can_resume() {
            return Ok(());
        }
        self.claim(sequence)?;
        let unread = sequence.rewind().map_err(|error| explained(&self.plan, error))?;
        let start = sequence.tokens().len();
        if let Err(error) = self.read(sequence, &unread) {
            sequence.owe(&unread[sequence.tokens().len() - start..]);
            return Err(error);
        }
        Ok(())
    }

    /// Refuses another engine's sequence, even of the same shape. One that no engine made becomes this one's.
    pub(crate) fn claim(&self, sequence: &mut Sequence) -> Result<()> {
        let mut caches = sequence.layers().iter();
        let suits = |(memory, device): (Memory, Option<&candle_core::Device>)| {
            // Only an engine makes a sequence with a recurrent state, so its owner tells.
            let Memory::KeysAndValues(heads) = memory else { return !sequence.recurrent_layers().is_empty() };
            let Some(layer) = caches.next() else { return false };
            let is_in_place = match (&layer.device, device) {
                (Some(found), Some(wanted)) => found.same_device(wanted),
                (found, wanted) => found.is_some() == wanted.is_some(),
            };
            let has_window = layer.is_ring() == heads.window.is_some_and(|window| window < sequence.capacity());
            is_in_place && has_window && (layer.keys.heads, layer.keys.head_dim) == (heads.kv, heads.key_dim)
        };
        let fits = self.states().all(suits) && caches.next().is_none();
        if fits && sequence.claim(self.id) { Ok(()) } else { Err(Error::ForeignSequence) }
    }

    /// Refuses a feed before any of it reaches the cache.
    pub(crate) fn check(&self, sequence: &mut Sequence, tokens: &[u32]) -> Result<()> {
        self.claim(sequence)?;
        let capacity_tokens = sequence.capacity().min(self.plan.settings.context_tokens);
        self.check_within(capacity_tokens, sequence.tokens().len(), tokens)
    }

    /// Whether a planned sequence that holds `held` tokens can take these.
    pub(crate) fn check_tokens(&self, held: usize, tokens: &[u32]) -> Result<()> {
        self.check_within(self.plan.settings.context_tokens, held, tokens)
    }

    fn check_within(&self, capacity_tokens: usize, held: usize, tokens: &[u32]) -> Result<()> {
        let vocab = self.vocab();
        let total = held + tokens.len();
        if tokens.is_empty() {
            Err(Error::EmptyPrompt)
        } else if total > capacity_tokens {
            Err(Error::PromptTooLong { tokens: total, capacity_tokens })
        } else {
            let is_known = |id: u32| (id as usize) < vocab || is_image(id) && self.sight.is_some();
            tokens.iter().find(|&&id| !is_known(id)).map_or(Ok(()), |&id| Err(Error::Token { id, vocab }))
        }
    }

    fn logits(&mut self, first: usize, rows: usize) -> Result<&mut [f32]> {
        let values = self.project(first, rows)?;
        finite(&self.plan, &mut self.logits[..values])
    }

    /// Puts the logits of some rows of the last step at the start of the buffer, and returns their length.
    pub(crate) fn project(&mut self, first: usize, rows: usize) -> Result<usize> {
        let values = rows * self.vocab();
        if rows > 0 {
            let projected = self.runner.logits(self.skipped_rows + first, &mut self.logits[..values]);
            projected.map_err(|error| explained(&self.plan, error))?;
            self.packing.after_pass();
            self.files.check()?;
        }
        Ok(values)
    }
}

pub(crate) fn finite<'a>(plan: &Plan, logits: &'a mut [f32]) -> Result<&'a mut [f32]> {
    if all_finite(Isa::best_vectors(), logits) {
        Ok(logits)
    } else {
        Err(Error::NotFinite { model: plan.spec().name.clone() })
    }
}
