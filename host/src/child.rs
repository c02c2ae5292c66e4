//! A process under test, which cannot outlive us.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{self, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

use crate::cpus;
use crate::process::Process;

/// Enough to load a large tokenizer on a busy host.
const START_TIMEOUT: Duration = Duration::from_secs(60);
const READY_POLL_INTERVAL: Duration = Duration::from_millis(20);
const LOG_TAIL_BYTES: u64 = 2_000;

pub struct Child {
    name: &'static str,
    process: process::Child,
    stdout: Receiver<String>,
    /// Its standard error, in a file without a name.
    log: File,
}

impl Child {
    /// Starts `command` on `cpus`, and leaves the caller pinned there too. The kernel kills the child
    /// when the calling thread ends, however that happens.
    pub fn start(name: &'static str, command: &mut Command, cpus: &[usize]) -> Result<Self> {
        let log = tempfile::tempfile().context("cannot make a temporary file")?;
        let parent = getpid();
        let die_with_parent = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
        };
        // SAFETY: the closure makes two system calls. It takes no lock and allocates nothing.
        unsafe { command.pre_exec(die_with_parent) };
        cpus::pin(cpus).with_context(|| format!("cannot run on CPUs {}", cpus::format(cpus)))?;
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log.try_clone()?);
        let mut process = command.spawn().with_context(|| format!("cannot start {name}"))?;

        let lines = BufReader::new(process.stdout.take().expect("it was piped")).lines();
        let (sender, stdout) = mpsc::sync_channel(1_024);
        // The thread reads to the end, and drops what nobody takes, so that the child never blocks on its output.
        thread::spawn(move || {
            for line in lines.map_while(Result::ok) {
                let _ = sender.try_send(line);
            }
        });
        Ok(Self { name, process, stdout, log })
    }

    /// Waits for the next line of output that starts with `prefix`, and returns the rest of it.
    pub fn announced(&mut self, prefix: &str) -> Result<String> {
        loop {
            let line = self.stdout.recv_timeout(START_TIMEOUT).map_err(|error| match error {
                RecvTimeoutError::Timeout => self.failure("did not start in time"),
                RecvTimeoutError::Disconnected => self.failure("failed to start"),
            })?;
            if let Some(rest) = line.strip_prefix(prefix) {
                return Ok(rest.trim().to_owned());
            }
        }
    }

    pub fn check_running(&mut self) -> Result<()> {
        self.process.try_wait()?.map_or(Ok(()), |status| Err(self.failure(&format!("ended early ({status})"))))
    }

    /// Calls `probe` until it succeeds, which tells that the child is ready.
    pub fn wait_until<T>(&mut self, mut probe: impl FnMut() -> Result<T>) -> Result<T> {
        let started = Instant::now();
        loop {
            let error = match probe() {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            self.check_running()?;
            ensure!(started.elapsed() < START_TIMEOUT, self.failure(&format!("is not ready: {error:#}")));
            thread::sleep(READY_POLL_INTERVAL);
        }
    }

    pub fn process(&self) -> Process {
        Process(self.process.id())
    }

    /// An error that ends with the child's last words.
    pub fn failure(&self, what: &str) -> anyhow::Error {
        let mut tail = [0; LOG_TAIL_BYTES as usize];
        let from = self.log.metadata().map_or(0, |log| log.len().saturating_sub(LOG_TAIL_BYTES));
        let length = self.log.read_at(&mut tail, from).unwrap_or(0);
        anyhow!("{}", format!("{} {what}\n{}", self.name, String::from_utf8_lossy(&tail[..length])).trim_end())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // Either fails only if the child has ended already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_that_fails_to_start_is_quoted() {
        let mut command = Command::new("sh");
        command.args(["-c", "echo no such ring >&2"]);
        let mut child = Child::start("the gateway", &mut command, &cpus::allowed()).unwrap();
        assert_eq!(child.announced("listening").unwrap_err().to_string(), "the gateway failed to start\nno such ring");
    }
}
