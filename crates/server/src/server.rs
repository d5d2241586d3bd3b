//! Starts the threads, accepts connections, and drains them at a signal.

use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tare_confine::{Helper, Task, TryGrammar};
use tare_engine::{Budget, Engine};
use tare_text::Tokenizer;
use tokio::runtime::{self, Runtime};
use tokio::sync::{Notify, Semaphore, watch};
use tokio_io_timeout::TimeoutStream;

use crate::app::App;
use crate::app::unix_seconds;
use crate::buffers::Buffers;
use crate::error::{Error, Result};
use crate::guard::{Access, Guard};
use crate::journal::{Journal, Writer};
use crate::limits;
use crate::metrics::Metrics;
use crate::model::{Judge, ServedModel};
use crate::needs::Intake;
use crate::routes;
use crate::scheduler::{Lane, Scheduler};

/// Schemas are walked recursively. This is well over the stack on which each has been tried.
const STACK_BYTES: usize = 4 * TryGrammar::STACK_BYTES;
/// From the end of a request until its memory goes back to the system, so that a burst of them pays for that once.
const TIDY_TIME: Duration = Duration::from_millis(200);

/// A model, loaded from its plan in the server's budget.
pub struct Loaded {
    /// Its name in the API.
    pub id: String,
    /// The name that it was loaded by, which requests may use too.
    pub source: String,
    pub engine: Engine,
    pub tokenizer: Tokenizer,
}

pub struct Config {
    pub access: Access,
    /// The budget must have counted its [`Intake::needs`].
    pub intake: Intake,
    /// How long requests have to finish after SIGTERM.
    pub drain_time: Duration,
    /// The budget of thinking for a request that gives none.
    pub thinking_tokens: Option<usize>,
    /// Takes a line for the operator. No line holds a prompt or a reply.
    pub log: fn(&str),
}

pub struct Server {
    scheduler: Scheduler,
    runtime: Runtime,
    front: Front,
    writer: Writer,
}

/// The HTTP side.
struct Front {
    listener: tokio::net::TcpListener,
    signals: Signals,
    app: Arc<App>,
    guard: Arc<Guard>,
    drain_time: Duration,
}

impl Server {
    /// Allocates each model's pool, and takes over SIGTERM and Ctrl-C.
    pub fn new(listener: TcpListener, loaded: Vec<Loaded>, budget: Budget, config: Config) -> Result<Self> {
        config.access.check()?;
        let ids: Vec<&str> = loaded.iter().map(|model| model.id.as_str()).collect();
        if let Some(index) = (1..ids.len()).find(|&index| ids[..index].contains(&ids[index])) {
            return Err(Error::SameName(ids[index].into()));
        }
        tare_heap::hold_little_in_reserve();
        let (journal, writer) = Journal::start(config.log)?;
        let helper = Helper::default();
        let mut metrics = Metrics::new(budget.total_bytes());
        let shares = metrics.add_models(&ids);
        let mut models = Vec::new();
        let mut lanes = Vec::new();
        for (Loaded { id, source, engine, tokenizer }, metrics) in loaded.into_iter().zip(shares) {
            let generates = !engine.plan().spec().embeds();
            if generates && let Ok(Err(fault)) = tokenizer.template().map(|template| helper.check_template(template)) {
                (config.log)(&format!("warning: {id} can serve only /v1/completions, since {fault}"));
            }
            let model = Arc::new(ServedModel {
                id,
                source,
                name: engine.plan().spec().name.clone(),
                judge: Judge::of(&engine, &tokenizer),
                tokenizer,
                vocab: engine.vocab(),
                hidden: engine.hidden(),
                generates,
                context_tokens: engine.plan().settings.context_tokens,
                places: Arc::new(Semaphore::new(config.intake.places(engine.plan()))),
                metrics,
                grammars: Default::default(),
                ledger: Default::default(),
            });
            lanes.push(Lane::new(model.clone(), engine, journal.clone())?);
            models.push(model);
        }
        let (jobs, inbox) = mpsc::channel();
        let needs = config.intake.needs(&budget.plans);
        let app = Arc::new(App {
            models,
            budget,
            needs,
            queue: config.intake.queue,
            buffers: Buffers::new(needs.buffer_bytes),
            metrics,
            jobs,
            started: unix_seconds(),
            draining: AtomicBool::new(false),
            in_flight: watch::Sender::new(()),
            journal,
            helper,
            ended: Notify::new(),
            thinking_tokens: config.thinking_tokens,
        });
        let on_loopback = listener.local_addr()?.ip().is_loopback();
        let guard = Arc::new(Guard { access: config.access.clone(), on_loopback });

        // The plan has room to read one request at a time.
        let mut builder = runtime::Builder::new_current_thread();
        builder.max_blocking_threads(1).thread_keep_alive(Duration::MAX).thread_stack_size(STACK_BYTES);
        let runtime = builder.thread_name("tare-read").enable_all().build()?;
        listener.set_nonblocking(true)?;
        let (listener, signals) = runtime
            .block_on(async { io::Result::Ok((tokio::net::TcpListener::from_std(listener)?, Signals::new()?)) })?;
        Ok(Self {
            scheduler: Scheduler { lanes, inbox },
            runtime,
            front: Front { listener, signals, app, guard, drain_time: config.drain_time },
            writer,
        })
    }

    /// Serves until a signal comes and the requests in flight are done.
    pub fn run(self) -> Result<()> {
        let Self { scheduler, runtime, front, writer } = self;
        let http = thread::Builder::new().name("tare-http".into()).spawn(move || runtime.block_on(front.serve()))?;
        // It ends when the HTTP side has dropped its end of the inbox.
        let steps =
            thread::Builder::new().name("tare-steps".into()).stack_size(STACK_BYTES).spawn(|| scheduler.run())?;
        for thread in [steps, http] {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        }
        writer.finish();
        Ok(())
    }
}

impl Front {
    async fn serve(self) {
        let Self { listener, mut signals, app, guard, drain_time } = self;
        tokio::spawn(tidy(app.clone()));
        let connections = GracefulShutdown::new();
        let mut accepting = Box::pin(accept(listener, routes::router(app.clone(), guard), &connections));
        tokio::select! {
            () = &mut accepting => {}
            () = signals.next() => {}
        }
        app.draining.store(true, Ordering::Relaxed);
        app.journal.line(format!("draining: {} requests in flight", app.in_flight.receiver_count()));
        let mut patience = std::pin::pin!(async {
            let _ = tokio::time::timeout(drain_time, signals.next()).await;
            app.journal.line("warning: stopped before every request had finished".into());
        });
        // Meanwhile, new requests learn from a 503 that they should go elsewhere.
        tokio::select! {
            biased;
            () = app.in_flight.closed() => {}
            () = &mut accepting => {}
            () = &mut patience => return,
        }
        drop(accepting);
        tokio::select! {
            biased;
            () = connections.shutdown() => {}
            () = patience => {}
        }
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

/// Never returns.
async fn accept(listener: tokio::net::TcpListener, router: axum::Router, connections: &GracefulShutdown) {
    let room = Arc::new(Semaphore::new(limits::CONNECTIONS));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(limits::HEAD_TIME).max_buf_size(limits::HEAD_BYTES);
    while let Ok(permit) = room.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of file descriptors, most likely, until a connection ends.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        // Without it, tokens only arrive less evenly.
        let _ = stream.set_nodelay(true);
        let mut stream = TimeoutStream::new(stream);
        stream.set_write_timeout(Some(limits::WRITE_TIME));
        let service = TowerToHyperService::new(router.clone());
        let connection = connections.watch(http.serve_connection(TokioIo::new(Box::pin(stream)), service));
        tokio::spawn(async move { drop((connection.await, permit)) });
    }
}

/// Ctrl-C, and SIGTERM or on Windows Ctrl-Break.
#[cfg(unix)]
struct Signals(tokio::signal::unix::Signal, tokio::signal::unix::Signal);
#[cfg(windows)]
struct Signals(tokio::signal::windows::CtrlC, tokio::signal::windows::CtrlBreak);

impl Signals {
    #[cfg(unix)]
    fn new() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self(signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?))
    }

    #[cfg(windows)]
    fn new() -> io::Result<Self> {
        Ok(Self(tokio::signal::windows::ctrl_c()?, tokio::signal::windows::ctrl_break()?))
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}
