//! Hands the listening sockets to a new process, so that an upgrade refuses no connection.
//!
//! The sockets go as descriptors 3 and 4, as systemd would pass them. Over descriptor 5 the new
//! process says that it is ready, or why it is not; until then the old one serves on.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use command_fds::{CommandFdExt, FdMapping};
use listenfd::ListenFd;

use super::sockets::Sockets;

/// Marks an upgrade, and holds the drained replicas, which must stay drained.
const VARIABLE: &str = "EXPEDITER_UPGRADE";
const READY: &[u8] = b"ready";
/// Long enough to download a tokenizer.
const START_TIMEOUT: Duration = Duration::from_secs(300);

/// The process that this one replaces.
pub struct Predecessor {
    pub drained: BTreeSet<String>,
    channel: UnixDatagram,
}

impl Predecessor {
    pub fn find(inherited: &mut ListenFd) -> Result<Option<Self>> {
        let Ok(drained) = std::env::var(VARIABLE) else { return Ok(None) };
        let channel = inherited
            .take_unix_datagram(2)?
            .with_context(|| format!("{VARIABLE} is set, but no gateway started this one"))?;
        crate::process::note_predecessor();
        Ok(Some(Self { drained: serde_json::from_str(&drained).unwrap_or_default(), channel }))
    }

    pub fn tell(&self, outcome: Result<(), &anyhow::Error>) {
        // If it has died meanwhile, there is nobody to tell and all the more reason to go on.
        let _ = self.channel.send(&outcome.map_or_else(|error| format!("{error:#}").into_bytes(), |()| READY.to_vec()));
    }
}

/// Starts `program` with this process's arguments, and gives its process id once it is serving.
pub async fn start_successor(
    program: &Path,
    sockets: &Sockets,
    drained: BTreeSet<String>,
    cpus: Vec<usize>,
) -> Result<u32> {
    let (channel, far_end) = UnixDatagram::pair()?;
    let descriptors: [OwnedFd; 3] =
        [sockets.clients.try_clone()?.into(), sockets.admin.try_clone()?.into(), far_end.into()];
    let mut command = Command::new(program);
    command.args(std::env::args_os().skip(1)).env("LISTEN_FDS", "3").env_remove("LISTEN_PID");
    command.env(VARIABLE, serde_json::to_string(&drained)?);
    command.fd_mappings(
        descriptors.into_iter().zip(3..).map(|(parent_fd, child_fd)| FdMapping { parent_fd, child_fd }).collect(),
    )?;

    let (sender, outcome) = tokio::sync::oneshot::channel();
    // A thread of its own, since a child inherits its CPUs and the poller may be confined to one.
    std::thread::spawn(move || {
        let pinned = loadgen::cpus::pin(&cpus).map_err(Into::into);
        let outcome = pinned.and_then(|()| supervise(command, &channel, || sender.is_closed()));
        sender.send(outcome)
    });
    outcome.await?
}

fn supervise(mut command: Command, channel: &UnixDatagram, is_abandoned: impl Fn() -> bool) -> Result<u32> {
    let mut child = command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()))?;
    channel.set_read_timeout(Some(Duration::from_millis(100)))?;
    let (deadline, mut message) = (Instant::now() + START_TIMEOUT, [0; 4096]);
    let cause = loop {
        let exit = child.try_wait()?;
        match (channel.recv(&mut message).map(|length| &message[..length]), exit) {
            _ if is_abandoned() => break "the gateway is stopping".to_owned(),
            (Ok(READY), None) => return Ok(child.id()),
            (Ok(cause), _) if cause != READY => break String::from_utf8_lossy(cause).into_owned(),
            (_, Some(status)) => break format!("it ended with {status}"),
            _ if Instant::now() > deadline => break format!("it was not ready within {START_TIMEOUT:?}"),
            _ => {}
        }
    };
    let _ = child.kill();
    let _ = child.wait();
    bail!("the new process did not start: {cause}")
}
