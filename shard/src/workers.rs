//! A bounded pool of threads for work that would stall a shard: reading and tokenizing large bodies.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crossbeam::channel::{Sender, unbounded};
use futures_channel::oneshot;

use crate::budget::{Budget, Share};

/// Bytes that may wait for each worker: about a quarter of a second of prose.
const MAX_BACKLOG_BYTES: usize = 16 << 20;
/// What a job counts as at least, so that the backlog bounds their number too.
const MIN_JOB_BYTES: usize = 16 << 10;
/// Where a worker shares a core with a shard, the shard's streams go first.
const NICENESS: i32 = 10;

type Job = Box<dyn FnOnce() + Send>;

pub struct Workers {
    jobs: Sender<Job>,
    backlog: Budget,
    max_backlog_bytes: usize,
}

impl Workers {
    /// Each thread first calls `on_start`, to choose its CPUs.
    pub fn start(threads: usize, on_start: impl Fn() + Clone + Send + 'static) -> io::Result<Self> {
        let (jobs, inbox) = unbounded::<Job>();
        for index in 0..threads {
            let (inbox, on_start) = (inbox.clone(), on_start.clone());
            std::thread::Builder::new().name(format!("worker-{index}")).spawn(move || {
                on_start();
                // Lowering one's own priority fails only if it is lower already.
                let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS);
                for job in inbox {
                    let _ = catch_unwind(AssertUnwindSafe(job));
                }
            })?;
        }
        Ok(Self { jobs, backlog: Budget::default(), max_backlog_bytes: threads * MAX_BACKLOG_BYTES })
    }

    /// Takes room for a job over `bytes` of input, unless the backlog is full.
    pub fn reserve(&self, bytes: usize, tenant: Option<&Budget>) -> Option<Share> {
        let mut place = Share::new(&self.backlog, tenant, self.max_backlog_bytes);
        place.grow_to(bytes.max(MIN_JOB_BYTES)).then_some(place)
    }

    /// The job is skipped if the receiver is dropped first, and cancels it by panicking.
    /// One without a place must be quick, and the buffer budget bounds those.
    pub fn run<T: Send + 'static>(
        &self,
        place: Option<Share>,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let (sender, receiver) = oneshot::channel();
        let _ = self.jobs.send(Box::new(move || {
            let output = (!sender.is_canceled()).then(job);
            drop(place);
            if let Some(output) = output {
                let _ = sender.send(output);
            }
        }));
        receiver
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::Runtime;
    use crate::settings::Driver;

    #[test]
    fn a_full_backlog_refuses_and_a_panic_costs_one_job() {
        let workers = Workers::start(1, || {}).unwrap();
        let place = workers.reserve(MAX_BACKLOG_BYTES, None).unwrap();
        assert!(workers.reserve(1, None).is_none());
        Runtime::new(Driver::Epoll, 256).unwrap().block_on(async {
            assert_eq!(workers.run(Some(place), || 1).await, Ok(1));
            assert!(workers.run(None, || panic!("a fault in one job")).await.is_err());
            assert_eq!(workers.run(Some(workers.reserve(1, None).unwrap()), || 2).await, Ok(2));
        });
    }
}
