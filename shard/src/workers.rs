//! Threads for work that would stall a shard: reading and tokenizing large bodies.
//!
//! A worker takes its tenants in turn, a few milliseconds at a time, and each tenant's jobs in order.
//! A job holds its body, so the buffer limit bounds how many can wait.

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

struct WorkerJob {
    tenant: TenantId,
    work: Pin<Box<dyn Future<Output = ()> + Send>>,
}

pub struct Workers {
    /// Each job holds a clone of its worker's `Arc`, which thus counts the jobs.
    inboxes: Vec<Arc<Sender<WorkerJob>>>,
}

impl Workers {
    /// Each thread first calls `on_start`, to choose its CPUs.
    pub fn start(threads: usize, on_start: impl Fn() + Clone + Send + 'static) -> io::Result<Self> {
        let mut inboxes = Vec::new();
        for index in 0..threads.max(1) {
            let (sender, inbox) = unbounded();
            let on_start = on_start.clone();
            std::thread::Builder::new().name(format!("worker-{index}")).spawn(move || {
                on_start();
                // Lowering one's own priority fails only if it is lower already.
                let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS);
                take_turns(&inbox);
            })?;
            inboxes.push(Arc::new(sender));
        }
        Ok(Self { inboxes })
    }

    /// `work` may be pending only to give way. Dropping the receiver drops the work, and a panic in the work
    /// cancels the receiver.
    pub fn run<T: Send + 'static>(
        &self,
        tenant: TenantId,
        work: impl Future<Output = T> + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let inbox = self.inboxes.iter().min_by_key(|inbox| Arc::strong_count(inbox)).expect("there is at least one");
        let (sender, receiver) = oneshot::channel();
        let counted = Arc::clone(inbox);
        let while_wanted = async move {
            let mut work = pin!(work);
            let _counted = counted;
            let poll = |context: &mut Context| {
                if sender.is_canceled() {
                    return Poll::Ready(None);
                }
                work.as_mut().poll(context).map(Some)
            };
            if let Some(output) = std::future::poll_fn(poll).await {
                let _ = sender.send(output);
            }
        };
        let _ = inbox.send(WorkerJob { tenant, work: Box::pin(while_wanted) });
        receiver
    }
}

impl WorkerJob {
    /// Says whether the job is over, because it has finished or panicked.
    fn take_turn(&mut self) -> bool {
        let turn = AssertUnwindSafe(|| self.work.as_mut().poll(&mut Context::from_waker(Waker::noop())));
        !matches!(catch_unwind(turn), Ok(Poll::Pending))
    }
}

/// One worker's jobs, in a queue for each tenant.
#[derive(Default)]
struct TenantQueues {
    /// In the order of their next turns. None is empty.
    waiting: VecDeque<VecDeque<WorkerJob>>,
    /// The queue whose turn it is, or has just been.
    current: VecDeque<WorkerJob>,
}

impl TenantQueues {
    fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.current.is_empty()
    }

    fn add(&mut self, job: WorkerJob) {
        let is_own = |queue: &VecDeque<WorkerJob>| queue.front().is_some_and(|first| first.tenant == job.tenant);
        let own_queue = self.waiting.iter_mut().chain([&mut self.current]).find(|queue| is_own(queue));
        match own_queue {
            Some(queue) => queue.push_back(job),
            None => self.waiting.push_back(VecDeque::from([job])),
        }
    }

    fn give_next_turn(&mut self) {
        // The last turn's tenant goes behind those that came meanwhile, so that they do not wait for its second.
        if !self.current.is_empty() {
            self.waiting.push_back(std::mem::take(&mut self.current));
        }
        self.current = self.waiting.pop_front().unwrap_or_default();
        let Some(job) = self.current.front_mut() else { return };
        let is_over = job.take_turn();
        if is_over {
            self.current.pop_front();
        }
    }
}

/// Returns once the inbox is closed and every job is over.
fn take_turns(inbox: &Receiver<WorkerJob>) {
    let mut queues = TenantQueues::default();
    loop {
        if queues.is_empty() {
            let Ok(job) = inbox.recv() else { return };
            queues.add(job);
        }
        for job in inbox.try_iter() {
            queues.add(job);
        }
        queues.give_next_turn();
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
