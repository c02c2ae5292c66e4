//! A timer finer than tokio's, which rounds up to a millisecond and would send requests in clumps.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Instant;

use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub struct Alarm(AsyncFd<OwnedFd>);

impl Alarm {
    pub fn new() -> io::Result<Self> {
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC)?;
        // SAFETY: an `OwnedFd` stays open and keeps its number, and nothing here replaces it.
        Ok(Self(unsafe { AsyncFd::register_with_interest(timer, Interest::READABLE) }?))
    }

    pub async fn sleep_until(&self, deadline: Instant) -> io::Result<()> {
        while let Some(wait) = deadline.checked_duration_since(Instant::now()).filter(|wait| !wait.is_zero()) {
            let once =
                Itimerspec { it_interval: Timespec::default(), it_value: wait.try_into().map_err(io::Error::other)? };
            // Setting the timer also clears its count of expiries, which saves reading it.
            time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &once)?;
            self.0.readable().await?.clear_ready();
        }
        Ok(())
    }
}
