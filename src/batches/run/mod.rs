//! Runs batches: [`intake`] claims them, [`job`] takes each from its file to its results, [`pump`] keeps its lines
//! in flight, and [`flight`] is one attempt at a line.

mod flight;
mod head;
mod intake;
mod job;
mod pause;
mod pump;
mod work;

use std::sync::Arc;
use std::time::Duration;

pub use self::intake::take_up_batches;
use super::context::{Context, on_disk};

const SWEEP_INTERVAL: Duration = Duration::from_secs(300);

pub async fn sweep(context: &Arc<Context>) {
    loop {
        let store = context.store.clone();
        if let Err(error) = on_disk(move || store.sweep()).await {
            context.board.report(format!("cannot delete old files and batches: {error}"));
        }
        tokio::time::sleep(SWEEP_INTERVAL).await;
    }
}
