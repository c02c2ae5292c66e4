//! Threads for work that would stall a shard: reading and tokenizing large bodies.
//!
//! A worker takes its tenants in turn, a few milliseconds at a time, and each tenant's jobs in order.
//! A job holds its body, so the buffer budget bounds how many can wait.

use std::collections::VecDeque;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use crossbeam::channel::{Receiver, Sender, unbounded};
use futures_channel::oneshot;
use scheduler::request::TenantId;

/// Where a worker shares a core with a shard, the shard's streams go first.
const NICENESS: i32 = 10;

type Job = (TenantId, Pin<Box<dyn Future<Output = ()> + Send>>);

/// Each job holds a clone of its worker's `Arc`, which thus counts them.
pub struct Workers(Vec<Arc<Sender<Job>>>);

impl Workers {
    /// Each thread first calls `on_start`, to choose its CPUs.
    pub fn start(threads: usize, on_start: impl Fn() + Clone + Send + 'static) -> io::Result<Self> {
        let start = |index| {
            let ((jobs, inbox), on_start) = (unbounded(), on_start.clone());
            std::thread::Builder::new().name(format!("worker-{index}")).spawn(move || {
                on_start();
                // Lowering one's own priority fails only if it is lower already.
                let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS);
                take_turns(&inbox);
            })?;
            Ok(Arc::new(jobs))
        };
        (0..threads.max(1)).map(start).collect::<io::Result<_>>().map(Self)
    }

    /// `work` may be pending only to give way. It is dropped with the receiver, and cancels that by panicking.
    pub fn run<T: Send + 'static>(
        &self,
        tenant: TenantId,
        work: impl Future<Output = T> + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let worker = self.0.iter().min_by_key(|worker| Arc::strong_count(worker)).expect("there is at least one");
        let ((sender, receiver), counted) = (oneshot::channel(), Arc::clone(worker));
        let job = async move {
            let (mut work, _counted) = (pin!(work), counted);
            let poll = |context: &mut Context| {
                if sender.is_canceled() { Poll::Ready(None) } else { work.as_mut().poll(context).map(Some) }
            };
            std::future::poll_fn(poll).await.map(|output| sender.send(output));
        };
        let _ = worker.send((tenant, Box::pin(job)));
        receiver
    }
}

fn take_turns(inbox: &Receiver<Job>) {
    let (mut tenants, mut last) = (VecDeque::<VecDeque<Job>>::new(), VecDeque::new());
    loop {
        let awaited = if tenants.is_empty() && last.is_empty() { inbox.recv().ok() } else { None };
        for job in awaited.into_iter().chain(inbox.try_iter()) {
            let own =
                tenants.iter_mut().chain([&mut last]).find(|jobs| jobs.front().is_some_and(|first| first.0 == job.0));
            match own {
                Some(jobs) => jobs.push_back(job),
                None => tenants.push_back([job].into()),
            }
        }
        // After the newcomers, so that they do not wait for a second turn of the tenant that has just had one.
        tenants.extend(Some(last).filter(|jobs| !jobs.is_empty()));
        let Some(next) = tenants.pop_front() else { return };
        last = next;
        last.pop_front_if(|(_, job)| {
            let turn = AssertUnwindSafe(|| job.as_mut().poll(&mut Context::from_waker(Waker::noop())));
            !catch_unwind(turn).is_ok_and(|progress| progress.is_pending())
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::prompt::finish;

    #[test]
    fn endless_work_holds_up_only_its_own_tenant_and_only_while_it_is_wanted() {
        let workers = Workers::start(1, || {}).unwrap();
        let endless = workers.run(TenantId(1), std::future::pending::<()>());
        let mut behind = workers.run(TenantId(1), async { 1 });
        assert_eq!(finish(workers.run(TenantId(2), async { 2 })), Ok(2));
        assert_eq!(behind.try_recv(), Ok(None));
        drop(endless);
        assert_eq!(finish(behind), Ok(1));
    }

    #[test]
    fn a_panic_costs_one_job() {
        let workers = Workers::start(1, || {}).unwrap();
        assert!(finish(workers.run(TenantId(1), async { panic!("a fault in one job") })).is_err());
        assert_eq!(finish(workers.run(TenantId(1), async { 2 })), Ok(2));
    }
}
