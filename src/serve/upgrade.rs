//! Hands the listening sockets to a new process, so that an upgrade refuses no connection.
//!
//! The sockets go as descriptors 3 and 4, as systemd would pass them. Over descriptor 5 the new
//! process says that it is ready, or why it is not; until then the old one serves on. Just before that,
//! it asks over descriptor 6 for what the old one knows.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::os::unix::process::{CommandExt, parent_id};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use command_fds::{CommandFdExt, FdMapping};
use futures_util::FutureExt;
use host::process::Process;
use listenfd::ListenFd;
use nix::unistd::{ForkResult, fork};
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::sockets::Sockets;
use crate::table::{EarlyHandover, Running};

/// Marks an upgrade, and holds the drained replicas, which must stay drained.
const VARIABLE: &str = "EXPEDITER_UPGRADE";
/// The old process's id. Without it, the old process is the parent.
const PREDECESSOR_VARIABLE: &str = "EXPEDITER_PREDECESSOR";
/// Set for a gateway that stays closed although its file has no tenant.
const TENANTS_VARIABLE: &str = "EXPEDITER_HAD_TENANTS";
const READY: &[u8] = b"ready";
/// Long enough to download a tokenizer.
const START_TIMEOUT: Duration = Duration::from_secs(300);
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(10);

/// The process that this one replaces.
pub struct Predecessor {
    pub process: Process,
    pub inheritance: EarlyHandover,
    channel: UnixDatagram,
    /// The first release has none.
    handover: Option<UnixStream>,
}

impl Predecessor {
    pub fn find(inherited: &mut ListenFd) -> Result<Option<Self>> {
        let Ok(drained) = std::env::var(VARIABLE) else { return Ok(None) };
        let channel = inherited
            .take_unix_datagram(2)?
            .with_context(|| format!("{VARIABLE} is set, but no gateway started this one"))?;
        let process = Process(std::env::var(PREDECESSOR_VARIABLE).map_or(Ok(parent_id()), |id| id.parse())?);
        let had_tenants = std::env::var(TENANTS_VARIABLE).is_ok_and(|value| value == "true");
        let inheritance = EarlyHandover { drained: serde_json::from_str(&drained).unwrap_or_default(), had_tenants };
        let handover = inherited.take_custom(3, nix::libc::AF_UNIX, nix::libc::SOCK_STREAM, "a Unix stream")?;
        Ok(Some(Self { process, inheritance, channel, handover }))
    }

    pub async fn ask_for_handover(&self) -> Result<Vec<u8>> {
        let stream = self.handover.as_ref().context("the old process is of a release that hands nothing over")?;
        let (mut stream, mut bytes) = (into_async(stream.try_clone()?)?, Vec::new());
        stream.write_u8(0).await?;
        tokio::time::timeout(HANDOVER_TIMEOUT, stream.read_to_end(&mut bytes)).await??;
        Ok(bytes)
    }

    pub fn tell(&self, outcome: Result<(), &anyhow::Error>) {
        // If it has died meanwhile, there is nobody to tell and all the more reason to go on.
        let _ = self.channel.send(&outcome.map_or_else(|error| format!("{error:#}").into_bytes(), |()| READY.to_vec()));
    }
}

/// Starts `program` with this process's arguments, and gives its process id once it is serving.
pub async fn start_successor(program: &Path, sockets: &Sockets, running: &Running, cpus: Vec<usize>) -> Result<u32> {
    let (channel, far_end) = UnixDatagram::pair()?;
    let (EarlyHandover { drained, had_tenants }, (handover, far_handover)) = (running.early_handover(), UnixStream::pair()?);
    let descriptors: [OwnedFd; 4] =
        [sockets.clients.try_clone()?.into(), sockets.admin.try_clone()?.into(), far_end.into(), far_handover.into()];
    let mut command = Command::new(program);
    command.args(std::env::args_os().skip(1)).env("LISTEN_FDS", "4").env_remove("LISTEN_PID");
    command.env(VARIABLE, serde_json::to_string(&drained)?).env(PREDECESSOR_VARIABLE, std::process::id().to_string());
    command.env(TENANTS_VARIABLE, had_tenants.to_string());

    let (sender, outcome) = tokio::sync::oneshot::channel();
    // A thread of its own, since a child inherits its CPUs and the poller may be confined to one.
    std::thread::spawn(move || {
        let pinned = host::cpus::pin(&cpus).map_err(Into::into);
        let successor = pinned.and_then(|()| spawn_orphan(command, descriptors));
        let outcome = successor.and_then(|successor| supervise(successor, &channel, || sender.is_closed()));
        sender.send(outcome)
    });
    let answer = async {
        let mut stream = into_async(handover)?;
        stream.read_u8().await?;
        anyhow::Ok(stream.write_all(&running.pack_late_handover()?).await?)
    };
    tokio::select! {
        outcome = outcome => outcome?,
        // The new process reports whatever goes wrong with that.
        never = answer.then(|_| std::future::pending()) => never,
    }
}

fn into_async(stream: UnixStream) -> std::io::Result<tokio::net::UnixStream> {
    stream.set_nonblocking(true).and_then(|()| tokio::net::UnixStream::from_std(stream))
}

/// Starts it through a child that exits at once, so that systemd adopts it. A main process that is not
/// systemd's own child is killed at a stop instead of being waited for, and its crash goes unnoticed.
fn spawn_orphan(mut command: Command, descriptors: [OwnedFd; 4]) -> Result<Process> {
    let (mut id_reader, mut id_writer) = std::io::pipe()?;
    // SAFETY: between the first fork and the exec, this only forks, writes and exits, which take no lock of ours.
    unsafe {
        command.pre_exec(move || {
            let ForkResult::Parent { child } = fork()? else { return Ok(()) };
            let _ = id_writer.write_all(&child.as_raw().to_ne_bytes());
            nix::libc::_exit(0)
        });
    }
    let mappings = descriptors.into_iter().zip(3..).map(|(parent_fd, child_fd)| FdMapping { parent_fd, child_fd });
    let started = command.fd_mappings(mappings.collect())?.status();
    started.with_context(|| format!("cannot run {}", command.get_program().display()))?;
    // With it goes our end of the pipe, so that the read cannot wait.
    drop(command);
    let mut id = [0; 4];
    id_reader.read_exact(&mut id)?;
    Ok(Process(u32::from_ne_bytes(id)))
}

fn supervise(successor: Process, channel: &UnixDatagram, is_abandoned: impl Fn() -> bool) -> Result<u32> {
    channel.set_read_timeout(Some(Duration::from_millis(100)))?;
    let (deadline, mut message) = (Instant::now() + START_TIMEOUT, [0; 4096]);
    let cause = loop {
        let is_running = successor.is_running();
        match (channel.recv(&mut message).map(|length| &message[..length]), is_running) {
            _ if is_abandoned() => break "the gateway is stopping".to_owned(),
            (Ok(READY), true) => return Ok(successor.0),
            (Ok(cause), _) if cause != READY => break String::from_utf8_lossy(cause).into_owned(),
            (_, false) => bail!("the new process did not start: it ended; the log may say why"),
            _ if Instant::now() > deadline => break format!("it was not ready within {START_TIMEOUT:?}"),
            _ => {}
        }
    };
    let _ = successor.signal(Signal::KILL);
    bail!("the new process did not start: {cause}")
}
