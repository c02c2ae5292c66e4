//! What the kernel knows of a running process: its CPU time, memory and descriptors.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::time::ClockId;
use rustix::io::Errno;
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};

/// A process id.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Process(pub u32);

impl Process {
    /// User and kernel time so far, of all its threads. `/proc` would round it to 10 ms.
    pub fn cpu_time(self) -> Result<Duration> {
        let time = ClockId::pid_cpu_clock_id(nix::unistd::Pid::from_raw(self.0.cast_signed())).and_then(ClockId::now);
        Ok(time.with_context(|| format!("cannot read the CPU time of process {}", self.0))?.into())
    }

    pub fn resident_bytes(self) -> Result<u64> {
        let path = format!("/proc/{}/statm", self.0);
        let statm = fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
        let pages = statm.split(' ').nth(1).and_then(|pages| pages.parse::<u64>().ok());
        Ok(pages.with_context(|| format!("{path} has no resident size"))? * rustix::param::page_size() as u64)
    }

    /// The most that has been resident since the last call.
    pub fn take_peak_bytes(self) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0)).context("the process has ended")?;
        let kilobytes =
            status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok());
        fs::write(format!("/proc/{}/clear_refs", self.0), "5")?;
        kilobytes.map(|kilobytes: u64| kilobytes << 10).context("the process has ended")
    }

    pub fn descriptors(self) -> Result<usize> {
        let path = format!("/proc/{}/fd", self.0);
        Ok(fs::read_dir(&path).with_context(|| format!("cannot read {path}"))?.count())
    }

    /// The inodes of its sockets, as `/proc/net/tcp` gives them.
    pub fn sockets(self) -> Result<Vec<String>> {
        let path = format!("/proc/{}/fd", self.0);
        let entries = fs::read_dir(&path).with_context(|| format!("cannot read {path}"))?;
        let targets = entries.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        let inode = |target: PathBuf| Some(target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.to_owned());
        Ok(targets.filter_map(inode).collect())
    }

    /// One that has ended and that nobody has waited for yet does not count.
    pub fn is_running(self) -> bool {
        match fs::read_to_string(format!("/proc/{}/stat", self.0)) {
            Ok(stat) => stat.rsplit_once(") ").is_some_and(|(_name, state)| !state.starts_with(['Z', 'X'])),
            // Having no descriptor to spare, say, tells nothing about it.
            Err(error) => matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM)),
        }
    }

    pub fn signal(self, signal: Signal) -> Result<()> {
        let pid = i32::try_from(self.0).ok().and_then(Pid::from_raw).context("not a process id")?;
        kill_process(pid, signal).with_context(|| format!("cannot signal process {}", self.0))
    }
}

/// Lets this process, and those that it starts later, open as many descriptors as the host allows.
pub fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_can_be_measured_until_it_is_gone() {
        let this = Process(std::process::id());
        let before = this.cpu_time().unwrap();
        assert!(this.is_running() && this.descriptors().unwrap() >= 3);
        assert!(this.cpu_time().unwrap() > before);

        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let other = Process(child.id());
        other.signal(Signal::KILL).unwrap();
        child.wait().unwrap();
        assert!(!other.is_running() && other.cpu_time().is_err());
    }
}
