//! Starts replicas, spreads them over threads, and stops them.

use std::net::{SocketAddr, TcpListener};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, anyhow};
use futures_util::future::{select_all, try_join_all};
use socket2::{Domain, Socket, Type};
use tokio::sync::{mpsc, oneshot};

use super::adapters::Adapters;
use super::kv_events::{Publisher, Sockets};
use super::replica::Replica;
use super::words::Vocabulary;
use super::{Settings, Tokenize, connection};

/// A burst of connections must not be dropped and retried a second later. The kernel may lower it.
const BACKLOG: i32 = 8192;

/// Running replicas. Dropping it closes their ports and connections at once, as a crash would.
pub struct Fleet {
    addresses: Vec<SocketAddr>,
    /// A thread runs until its sender is dropped.
    threads: Vec<(oneshot::Sender<()>, JoinHandle<()>)>,
    /// Each thread reports its end once.
    exits: mpsc::UnboundedReceiver<anyhow::Result<()>>,
}

/// The parts of a replica that can fail, made before its thread starts.
struct Prepared {
    settings: Settings,
    listener: TcpListener,
    kv_sockets: Option<Sockets>,
    adapters: Adapters,
}

impl Fleet {
    /// Returns once every replica is listening. There is a thread for each CPU that the caller may
    /// use, or for each replica if those are fewer. Without a tokenizer, prompts are split into words.
    pub fn start(settings: Settings, tokenizer: Option<Arc<dyn Tokenize>>) -> anyhow::Result<Self> {
        settings.check()?;
        let thread_count = thread::available_parallelism().map_or(1, usize::from).min(settings.replicas);
        let mut shares: Vec<Vec<Prepared>> = (0..thread_count).map(|_| Vec::new()).collect();
        let mut addresses = Vec::new();
        for index in 0..settings.replicas {
            let prepared = prepare(&settings, index)?;
            addresses.push(prepared.listener.local_addr()?);
            shares[index % thread_count].push(prepared);
        }

        let vocabulary = Vocabulary::new(tokenizer);
        let (exit, exits) = mpsc::unbounded_channel();
        let mut fleet = Self { addresses, threads: Vec::new(), exits };
        for (index, share) in shares.into_iter().enumerate() {
            let (stop, stopped) = oneshot::channel();
            let vocabulary = vocabulary.clone();
            let exit = exit.clone();
            let thread = thread::Builder::new().name(format!("sim-{index}")).spawn(move || {
                let outcome = catch_unwind(AssertUnwindSafe(|| run(share, &vocabulary, stopped)));
                exit.send(outcome.unwrap_or_else(|_| Err(anyhow!("a simulated replica panicked")))).ok();
            });
            fleet.threads.push((stop, thread.context("cannot start a thread for the replicas")?));
        }
        Ok(fleet)
    }

    /// Each replica's base URL, such as `http://127.0.0.1:8001`.
    pub fn urls(&self) -> Vec<String> {
        self.addresses.iter().map(|address| format!("http://{address}")).collect()
    }

    /// Blocks for as long as all replicas of all `fleets` serve, which is for ever unless one fails.
    /// Not for use inside an async runtime.
    pub fn wait_for_any(mut fleets: Vec<Self>) -> anyhow::Result<()> {
        if fleets.is_empty() {
            return Ok(());
        }
        let first_exit = select_all(fleets.iter_mut().map(|fleet| Box::pin(fleet.exits.recv())));
        let (exit, ..) = tokio::runtime::Builder::new_current_thread().build()?.block_on(first_exit);
        exit.unwrap_or(Ok(()))
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        for (stop, thread) in self.threads.drain(..) {
            drop(stop);
            thread.join().ok();
        }
    }
}

fn prepare(settings: &Settings, index: usize) -> anyhow::Result<Prepared> {
    let listen = |first_port: u16, offset: usize| {
        let port = if first_port == 0 { 0 } else { usize::from(first_port) + offset };
        let port = u16::try_from(port).map_err(|_| anyhow!("the ports from {first_port} on run past 65535"))?;
        let address = SocketAddr::new(settings.listen.ip(), port);
        bind(address).with_context(|| format!("cannot listen on {address}"))
    };
    let kv_sockets = match settings.kv_events {
        Some(port) => Some(Sockets { publish: listen(port, 2 * index)?, replay: listen(port, 2 * index + 1)? }),
        None => None,
    };
    let mut adapters = Adapters::default();
    for (name, path) in &settings.loras {
        adapters.load(settings, name, path, false).map_err(|error| anyhow!("--lora {name}={path}: {error}"))?;
    }
    let listener = listen(settings.listen.port(), index)?;
    Ok(Prepared { settings: settings.of_replica(index), listener, kv_sockets, adapters })
}

fn bind(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    // Accepted connections inherit it.
    socket.set_tcp_nodelay(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

fn run(share: Vec<Prepared>, vocabulary: &Vocabulary, stopped: oneshot::Receiver<()>) -> anyhow::Result<()> {
    let replicas = share.into_iter().map(|prepared| serve(prepared, vocabulary.clone()));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    tokio::task::LocalSet::new().block_on(&runtime, async {
        // As a task of its own, so that it is not polled whenever a connection is.
        let serving = tokio::task::spawn_local(try_join_all(replicas));
        tokio::select! {
            outcome = serving => outcome?.map(drop),
            _ = stopped => Ok(()),
        }
    })
}

async fn serve(prepared: Prepared, vocabulary: Vocabulary) -> anyhow::Result<()> {
    let listener = tokio::net::TcpListener::from_std(prepared.listener)?;
    let publisher = match prepared.kv_sockets {
        Some(sockets) => Some(Publisher::start(sockets).await.context("cannot publish KV events")?),
        None => None,
    };
    let kv_source = publisher.as_ref().map(Publisher::source);
    let replica = Rc::new(Replica::new(prepared.settings, vocabulary, prepared.adapters, kv_source));
    tokio::join!(connection::accept(listener, &replica), replica.run(publisher));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_failure_of_a_later_fleet_ends_the_wait() {
        let [(_serving, first), (failing, second)] = [(); 2].map(|()| mpsc::unbounded_channel());
        failing.send(Err(anyhow!("it broke"))).unwrap();
        let fleets = [first, second].map(|exits| Fleet { addresses: Vec::new(), threads: Vec::new(), exits });
        assert_eq!(Fleet::wait_for_any(fleets.into()).unwrap_err().to_string(), "it broke");
    }
}
