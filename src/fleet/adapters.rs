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

use super::handle::Handle;
use super::probe::Prober;

/// How often to look for idle adapters.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

pub async fn serve_needs(handle: &Handle, mut needs: UnboundedReceiver<AdapterNeed>) -> Option<()> {
    let mut calls = JoinSet::<(String, bool)>::new();
    let mut sweeps = tokio::time::interval(SWEEP_INTERVAL);
    loop {
        tokio::select! {
            need = needs.next() => {
                let AdapterNeed { source, loaded } = need?;
                handle.inspect(|replica| {
                    // A request that came before a reload must not bring the old weights back.
                    let source = replica.spec.adapter(&source.name).cloned().unwrap_or(source);
                    replica.loader.handle_need(source, loaded);
                })?;
            }
            Some(ended) = calls.join_next() => {
                let (name, succeeded) = ended.expect("a call for an adapter neither panics nor is aborted");
                handle.update(|replica| replica.handle_adapter_call(&name, succeeded))?;
            }
            _ = sweeps.tick() => handle.inspect(|replica| replica.sweep_adapters(clock::now()))?,
        }
        while let Some(action) = handle.inspect(|replica| replica.loader.poll_action())? {
            match action {
                Action::Load(source) => _ = calls.spawn(call(handle.prober()?, handle.name.clone(), source, true)),
                Action::Unload(source) => _ = calls.spawn(call(handle.prober()?, handle.name.clone(), source, false)),
                Action::Resume { waiters, is_loaded } => {
                    waiters.into_iter().for_each(|waiter| _ = waiter.send(is_loaded))
                }
            }
        }
    }
}

async fn call(prober: Prober, replica: String, source: Source, is_load: bool) -> (String, bool) {
    let (action, result) = match is_load {
        true => ("load", prober.load_adapter(&source).await),
        false => ("unload", prober.unload_adapter(&source).await),
    };
    match &result {
        Ok(()) => tracing::info!(replica, adapter = source.name, action, "an adapter has moved"),
        Err(error) => tracing::warn!(replica, adapter = source.name, action, %error, "a call for an adapter failed"),
    }
    (source.name, result.is_ok())
}
