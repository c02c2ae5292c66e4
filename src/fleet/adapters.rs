//! Makes the calls that load and unload one replica's adapters. Its [`Loader`] decides which.
//!
//! [`Loader`]: scheduler::loader::Loader

use std::time::Duration;

use futures_channel::mpsc::UnboundedReceiver;
use futures_util::StreamExt;
use scheduler::adapters::Source;
use scheduler::loader::Action;
use shard::clock;
use shard::table::pool::AdapterNeed;
use tokio::task::JoinSet;

use super::handle::ReplicaHandle;
use super::probe::{ProbeError, Prober};

/// How often to look for idle adapters.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

struct EndedCall {
    adapter: String,
    succeeded: bool,
}

/// Ends when the replica is gone.
pub async fn serve_needs(handle: &ReplicaHandle, mut needs: UnboundedReceiver<AdapterNeed>) -> Option<()> {
    let mut calls = JoinSet::<EndedCall>::new();
    let mut sweeps = tokio::time::interval(SWEEP_INTERVAL);
    loop {
        tokio::select! {
            need = needs.next() => {
                let AdapterNeed { source, loaded } = need?;
                handle.with(|replica| {
                    // A request that came before a reload must not bring the old weights back.
                    let source = replica.spec.adapter(&source.name).cloned().unwrap_or(source);
                    replica.loader.handle_need(source, loaded);
                })?;
            }
            Some(ended) = calls.join_next() => {
                let EndedCall { adapter, succeeded } = ended.expect("a call for an adapter neither panics nor is aborted");
                handle.update(|replica| replica.handle_adapter_call(&adapter, succeeded))?;
            }
            _ = sweeps.tick() => handle.with(|replica| replica.sweep_adapters(clock::now()))?,
        }
        while let Some(action) = handle.with(|replica| replica.loader.poll_action())? {
            match action {
                Action::Load(source) => {
                    calls.spawn(load(handle.prober()?, handle.name.clone(), source));
                }
                Action::Unload(source) => {
                    calls.spawn(unload(handle.prober()?, handle.name.clone(), source));
                }
                Action::Resume { waiters, is_loaded } => {
                    for waiter in waiters {
                        let _ = waiter.send(is_loaded);
                    }
                }
            }
        }
    }
}

async fn load(prober: Prober, replica: String, source: Source) -> EndedCall {
    let result = prober.load_adapter(&source).await;
    end_call(&replica, source.name, "load", result)
}

async fn unload(prober: Prober, replica: String, source: Source) -> EndedCall {
    let result = prober.unload_adapter(&source).await;
    end_call(&replica, source.name, "unload", result)
}

fn end_call(replica: &str, adapter: String, action: &str, result: Result<(), ProbeError>) -> EndedCall {
    match &result {
        Ok(()) => tracing::info!(replica, adapter, action, "an adapter has moved"),
        Err(error) => tracing::warn!(replica, adapter, action, %error, "a call for an adapter failed"),
    }
    EndedCall { adapter, succeeded: result.is_ok() }
}
