//! Accepting connections, so that no number of them takes the files that jobs need.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::Router;
use futures_util::future::{pending, select};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::sleep;

/// How long a connection may be idle, or take over a request's headers.
const IDLE: Duration = Duration::from_secs(10);
/// How long a new one may stay silent while others wait for its place.
const GRACE: Duration = Duration::from_millis(500);
/// Files for the model, and for the largest batch's takes.
const RESERVED_FILES: u64 = 160;
const MOST_FILES: u64 = 16_384;

pub async fn accept(listener: TcpListener, router: Router) {
    let files = rlimit::increase_nofile_limit(MOST_FILES).unwrap_or(1024).min(MOST_FILES);
    // Each connection may also hold a file that it sends or receives.
    let places = Arc::new(Semaphore::new((files.saturating_sub(RESERVED_FILES) / 2).max(files / 4) as usize));
    let is_crowded = watch::Sender::new(false);
    loop {
        is_crowded.send_if_modified(|is| std::mem::replace(is, places.available_permits() == 0) != *is);
        let Ok(place) = places.clone().acquire_owned().await else { return };
        match listener.accept().await {
            Ok((socket, _)) => {
                let connection = serve(socket, router.clone(), is_crowded.subscribe());
                tokio::spawn(async move { (connection.await, place) });
            }
            // Mostly a shortage of files, which may pass.
            Err(_) => sleep(GRACE).await,
        }
    }
}

async fn serve(socket: TcpStream, router: Router, mut is_crowded: watch::Receiver<bool>) {
    // Otherwise a small body waits for the acknowledgement of its headers.
    let _ = socket.set_nodelay(true);
    let has_asked = AtomicBool::new(false);
    let router = TowerToHyperService::new(router);
    let service = service_fn(|request| {
        has_asked.store(true, Relaxed);
        router.call(request)
    });
    let mut http = http1::Builder::new();
    let connection =
        http.timer(TokioTimer::new()).header_read_timeout(IDLE).serve_connection(TokioIo::new(socket), service);
    let make_way = async {
        sleep(GRACE).await;
        if is_crowded.wait_for(|&is| is).await.is_err() || has_asked.load(Relaxed) {
            pending::<()>().await;
        }
    };
    select(pin!(connection), pin!(make_way)).await;
}
