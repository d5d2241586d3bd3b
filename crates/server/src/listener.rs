//! Accepts connections, and drains them at a signal.

use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::sync::Semaphore;
use tokio_io_timeout::TimeoutStream;

use crate::app::App;
use crate::guard::{Access, Guard};
use crate::{limits, routes};

pub struct Listener {
    listener: tokio::net::TcpListener,
    signals: Signals,
    guard: Arc<Guard>,
    drain_time: Duration,
}

impl Listener {
    /// Takes over SIGTERM and Ctrl-C. Call it within the runtime.
    pub fn new(listener: TcpListener, access: Access, drain_time: Duration) -> io::Result<Self> {
        let guard = Arc::new(Guard { access, on_loopback: listener.local_addr()?.ip().is_loopback() });
        listener.set_nonblocking(true)?;
        Ok(Self { listener: tokio::net::TcpListener::from_std(listener)?, signals: Signals::new()?, guard, drain_time })
    }

    /// Returns once a signal has come and the requests in flight are done.
    pub async fn serve(self, app: Arc<App>) {
        let Self { listener, mut signals, guard, drain_time } = self;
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
