//! Hands the listening sockets to a new process, so that an upgrade refuses no connection.
//!
//! The sockets go as descriptors 3 and 4, as systemd would pass them. Over descriptor 5 the new process says that it
//! is ready, or why it is not; until then the old one serves on. Descriptor 6 carries the hand-over. The new process
//! asks for its early part first of all, and for its late part just before it is ready.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use command_fds::{CommandFdExt, FdMapping};
use host::process::Process;
use listenfd::ListenFd;
use nix::unistd::{ForkResult, fork};
use rustix::process::Signal;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use super::sockets::Sockets;
use crate::table::{EarlyHandover, Running};

/// Marks an upgrade.
const UPGRADE_VARIABLE: &str = "EXPEDITER_UPGRADE";
/// The old process's id.
const PREDECESSOR_VARIABLE: &str = "EXPEDITER_PREDECESSOR";
/// The answer is a line of JSON.
const ASK_EARLY: u8 = 1;
/// The answer lasts until the stream ends.
const ASK_LATE: u8 = 0;
const READY: &[u8] = b"ready";
/// Long enough to download a tokenizer.
const START_TIMEOUT: Duration = Duration::from_secs(300);
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(10);

/// The process that this one replaces.
pub struct Predecessor {
    pub process: Process,
    reports: UnixDatagram,
    handover: UnixStream,
}

impl Predecessor {
    pub fn find(inherited: &mut ListenFd) -> Result<Option<Self>> {
        if std::env::var(UPGRADE_VARIABLE).is_err() {
            return Ok(None);
        }
        let no_gateway = || format!("{UPGRADE_VARIABLE} is set, but no gateway started this one");
        let reports = inherited.take_unix_datagram(2)?.with_context(no_gateway)?;
        let handover = inherited.take_custom(3, nix::libc::AF_UNIX, nix::libc::SOCK_STREAM, "a Unix stream")?;
        let handover = handover.with_context(no_gateway)?;
        let id = std::env::var(PREDECESSOR_VARIABLE).with_context(no_gateway)?;
        Ok(Some(Self { process: Process(id.parse()?), reports, handover }))
    }

    pub async fn early_handover(&self) -> Result<EarlyHandover> {
        if let Some(handover) = early_handover_of_0d61b80() {
            return Ok(handover);
        }
        let mut stream = BufReader::new(self.ask(ASK_EARLY).await?);
        let mut line = String::new();
        tokio::time::timeout(HANDOVER_TIMEOUT, stream.read_line(&mut line)).await??;
        Ok(serde_json::from_str(&line)?)
    }

    pub async fn late_handover(&self) -> Result<Vec<u8>> {
        let mut stream = self.ask(ASK_LATE).await?;
        let mut bytes = Vec::new();
        tokio::time::timeout(HANDOVER_TIMEOUT, stream.read_to_end(&mut bytes)).await??;
        Ok(bytes)
    }

    async fn ask(&self, question: u8) -> Result<tokio::net::UnixStream> {
        let mut stream = into_async(self.handover.try_clone()?)?;
        stream.write_u8(question).await?;
        Ok(stream)
    }

    pub fn report_ready(self) {
        self.report(READY);
    }

    pub fn report_failure(self, error: &anyhow::Error) {
        self.report(format!("{error:#}").as_bytes());
    }

    fn report(self, message: &[u8]) {
        // If the old process has died meanwhile, there is nobody to tell and all the more reason to go on.
        let _ = self.reports.send(message);
    }
}

/// That release answers only the late question, and puts the early part in the environment.
fn early_handover_of_0d61b80() -> Option<EarlyHandover> {
    let drained = serde_json::from_str(&std::env::var(UPGRADE_VARIABLE).ok()?).ok()?;
    let had_tenants = std::env::var("EXPEDITER_HAD_TENANTS").is_ok_and(|value| value == "true");
    Some(EarlyHandover { drained, had_tenants, ..EarlyHandover::default() })
}

/// Starts `program` with this process's arguments, and gives its process id once it is serving.
pub async fn start_successor(program: &Path, sockets: &Sockets, running: &Running, cpus: Vec<usize>) -> Result<u32> {
    let (reports, far_reports) = UnixDatagram::pair()?;
    let (handover, far_handover) = UnixStream::pair()?;
    let descriptors: [OwnedFd; 4] = [
        sockets.clients.try_clone()?.into(),
        sockets.admin.try_clone()?.into(),
        far_reports.into(),
        far_handover.into(),
    ];
    let mut command = Command::new(program);
    command
        .args(std::env::args_os().skip(1))
        .env("LISTEN_FDS", "4")
        .env_remove("LISTEN_PID")
        .env(UPGRADE_VARIABLE, "true")
        .env(PREDECESSOR_VARIABLE, std::process::id().to_string());

    let (sender, mut outcome) = tokio::sync::oneshot::channel();
    // A thread of its own, since a child inherits its CPUs and the poller may be confined to one.
    std::thread::spawn(move || {
        let start = || {
            host::cpus::pin(&cpus)?;
            let successor = spawn_orphan(command, descriptors)?;
            supervise(successor, &reports, || sender.is_closed())
        };
        let outcome = start();
        let _ = sender.send(outcome);
    });
    tokio::select! {
        outcome = &mut outcome => outcome?,
        // The new process reports whatever goes wrong with the hand-over.
        _ = answer_questions(handover, running) => outcome.await?,
    }
}

async fn answer_questions(stream: UnixStream, running: &Running) -> Result<()> {
    let mut stream = into_async(stream)?;
    while stream.read_u8().await? == ASK_EARLY {
        let line = serde_json::to_string(&running.early_handover())? + "\n";
        stream.write_all(line.as_bytes()).await?;
    }
    stream.write_all(&running.pack_late_handover()?).await?;
    Ok(())
}

fn into_async(stream: UnixStream) -> std::io::Result<tokio::net::UnixStream> {
    stream.set_nonblocking(true)?;
    tokio::net::UnixStream::from_std(stream)
}

/// Starts the command through a child that exits at once, so that systemd adopts it. A main process that is not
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
    // With the command goes our end of the pipe, so that the read cannot wait.
    drop(command);
    let mut id = [0; 4];
    id_reader.read_exact(&mut id)?;
    Ok(Process(u32::from_ne_bytes(id)))
}

fn supervise(successor: Process, reports: &UnixDatagram, is_abandoned: impl Fn() -> bool) -> Result<u32> {
    reports.set_read_timeout(Some(Duration::from_millis(100)))?;
    let deadline = Instant::now() + START_TIMEOUT;
    let mut buffer = [0; 4096];
    let cause = loop {
        // Before the read, so that what the process said as it ended is not missed.
        let is_running = successor.is_running();
        let report = reports.recv(&mut buffer).map(|length| &buffer[..length]);
        if is_abandoned() {
            break "the gateway is stopping".to_owned();
        }
        match report {
            Ok(READY) if is_running => return Ok(successor.0),
            Ok(READY) | Err(_) => {}
            Ok(cause) => break String::from_utf8_lossy(cause).into_owned(),
        }
        if !is_running {
            bail!("the new process did not start: it ended; the log may say why");
        }
        if Instant::now() > deadline {
            break format!("it was not ready within {START_TIMEOUT:?}");
        }
    };
    let _ = successor.signal(Signal::KILL);
    bail!("the new process did not start: {cause}")
}
