//! Starts and stops the server's threads.

use std::net::TcpListener;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use tare_confine::{Helper, Task, TryGrammar};
use tare_engine::Limits;
use tokio::runtime::{self, Runtime};
use tokio::sync::{Notify, watch};

use crate::app::{App, unix_seconds};
use crate::batch::{self, Outcome};
use crate::buffers::Buffers;
use crate::error::{Error, Result};
use crate::guard::Access;
use crate::journal::{Journal, Writer};
use crate::listener::Listener;
use crate::metrics::Metrics;
use crate::needs::Intake;
use crate::registry::catalog::Catalog;
use crate::registry::offer::Loaded;
use crate::registry::state::Registry;
use crate::registry::swapper::Swapper;
use crate::scheduler::{Order, Scheduler};

/// Schemas are walked recursively. This is well over the stack on which each has been tried.
const STACK_BYTES: usize = 4 * TryGrammar::STACK_BYTES;
/// From the end of a request until its memory goes back to the system, so that a burst of them pays for that once.
const TIDY_TIME: Duration = Duration::from_millis(200);

pub struct Config {
    pub catalog: Catalog,
    /// Those of the catalog's models that are loaded already.
    pub loaded: Vec<Loaded>,
    /// They must count the [`Intake::needs`].
    pub limits: Limits,
    pub intake: Intake,
    /// Takes a line for the operator. No line holds a prompt or a reply.
    pub log: fn(&str),
    pub logs_only_warnings: bool,
}

pub struct Server {
    app: Arc<App>,
    scheduler: Scheduler,
    swapper: Swapper,
    runtime: Runtime,
    writer: Writer,
}

impl Server {
    /// Allocates each loaded model's pool.
    pub fn new(config: Config) -> Result<Self> {
        let offers = &config.catalog.listing().offers;
        if let Some(index) = (1..offers.len()).find(|&at| offers[..at].iter().any(|it| it.id == offers[at].id)) {
            return Err(Error::SameName(offers[index].id.clone()));
        }
        tare_heap::hold_little_in_reserve();
        let (journal, writer) = Journal::start(config.log, config.logs_only_warnings)?;
        let (orders, inbox) = mpsc::channel();
        let helper = Helper::default();
        let swapper = Swapper {
            registry: Registry::new(config.limits),
            orders: orders.clone(),
            metrics: Arc::new(Metrics::new()),
            journal: journal.clone(),
            queue: config.intake.queue,
        };
        for loaded in config.loaded {
            if loaded.offer.card.jinja.is_some()
                && let Ok(Err(fault)) = loaded.tokenizer.template().map(|template| helper.check_template(template))
            {
                (config.log)(&format!("warning: {} can serve only /v1/completions, since {fault}", loaded.offer.id));
            }
            swapper.install(loaded)?;
        }
        let needs = config.intake.needs(&swapper.registry.state().budget().plans);
        let app = Arc::new(App {
            catalog: config.catalog,
            registry: swapper.registry.clone(),
            intake: config.intake,
            needs,
            buffers: Buffers::new(needs.buffer_bytes),
            metrics: swapper.metrics.clone(),
            orders,
            started: unix_seconds(),
            draining: AtomicBool::new(false),
            in_flight: watch::Sender::new(()),
            journal,
            helper,
            ended: Notify::new(),
        });
        // The plan has room to read one request at a time.
        let mut builder = runtime::Builder::new_current_thread();
        builder.max_blocking_threads(1).thread_keep_alive(Duration::MAX).thread_stack_size(STACK_BYTES);
        let runtime = builder.thread_name("tare-read").enable_all().build()?;
        Ok(Self { app, scheduler: Scheduler::new(inbox), swapper, runtime, writer })
    }

    /// Takes over SIGTERM and Ctrl-C, and calls `ready`. It then serves until a signal comes, and gives the requests in flight
    /// `drain_time` to finish.
    pub fn listen(
        self,
        listener: TcpListener,
        access: Access,
        drain_time: Duration,
        ready: impl FnOnce(),
    ) -> Result<()> {
        access.check()?;
        let listener = self.runtime.block_on(async { Listener::new(listener, access, drain_time) })?;
        ready();
        self.run(async |app| listener.serve(app).await)
    }

    /// Answers lines in OpenAI's batch format, several at a time, and hands each one's key and outcome to `answered` as it ends.
    pub fn answer_lines<Key>(
        self,
        lines: impl Iterator<Item = io::Result<(Key, Vec<u8>)>> + Send,
        answered: impl FnMut(Key, Outcome) -> io::Result<()> + Send,
    ) -> Result<()> {
        self.run(async |app| batch::answer_all(app, lines, answered).await)?
    }

    /// Runs the threads until `front` ends.
    fn run<T: Send>(self, front: impl AsyncFnOnce(Arc<App>) -> T + Send) -> Result<T> {
        let Self { app, scheduler, swapper, runtime, writer } = self;
        let stop = Stop { registry: app.registry.clone(), orders: app.orders.clone() };
        // No one waits for it, since it may be in the middle of a long load.
        thread::Builder::new().name("tare-load".into()).stack_size(STACK_BYTES).spawn(|| swapper.run())?;
        let steps =
            thread::Builder::new().name("tare-steps".into()).stack_size(STACK_BYTES).spawn(|| scheduler.run())?;
        let result = thread::scope(|scope| {
            let http = thread::Builder::new().name("tare-http".into()).spawn_scoped(scope, move || {
                let _stop = stop;
                runtime.spawn(tidy(app.clone()));
                runtime.block_on(front(app))
            })?;
            // First, so that a panic there ends the process.
            steps.join().unwrap_or_else(|panic| end_after(panic));
            io::Result::Ok(http.join().unwrap_or_else(|panic| end_after(panic)))
        })?;
        writer.finish();
        Ok(result)
    }
}

/// The panic's message has been printed, and the status is that of any other.
fn end_after(_panic: Box<dyn std::any::Any + Send>) -> ! {
    std::process::exit(101)
}

/// Ends the other threads when it is dropped.
struct Stop {
    registry: Arc<Registry>,
    orders: mpsc::Sender<Order>,
}

impl Drop for Stop {
    fn drop(&mut self) {
        self.registry.close();
        let _ = self.orders.send(Order::Stop);
    }
}

/// Gives the system back what requests have freed.
async fn tidy(app: Arc<App>) {
    loop {
        app.ended.notified().await;
        tokio::time::sleep(TIDY_TIME).await;
        tare_heap::give_back();
    }
}
