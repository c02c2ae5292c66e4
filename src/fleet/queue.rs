//! Runs a pool's queue, on a thread of its own on the poller core, so that no scrape or admin
//! page ever delays a grant.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwap;
use crossbeam::channel::{Receiver, unbounded};
use scheduler::Scheduler;
use scheduler::queue::Queue;
use shard::clock;
use shard::table::pool::{Dispatch, Replicas};
use shard::table::waiting::{QueueMessage, TicketReply, WaitingRoom};

/// Messages taken between two looks at the queue.
const MAX_BATCH: usize = 256;
/// For a message, while no request has a deadline.
const IDLE_WAIT: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct QueueGauge {
    waiting: AtomicUsize,
    limit: AtomicUsize,
}

impl QueueGauge {
    pub fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    pub fn set_limit(&self, max_waiting: usize) {
        self.limit.store(max_waiting, Relaxed);
    }
}

/// The thread ends when the last request that could reach the pool has.
pub fn start(max_waiting: usize) -> io::Result<(Dispatch, Arc<QueueGauge>)> {
    let (sender, inbox) = unbounded();
    let waker = sender.clone();
    let dispatch = Dispatch {
        replicas: Arc::default(),
        scheduler: Scheduler::new(move || {
            let _ = waker.send(QueueMessage::Wake);
        }),
        waiting_room: WaitingRoom::new(sender),
        retry_credit: Default::default(),
    };
    let gauge = Arc::new(QueueGauge { waiting: 0.into(), limit: max_waiting.into() });
    let queue = Queue::new(Arc::clone(&dispatch.scheduler), max_waiting);
    let replicas = Arc::clone(&dispatch.replicas);
    let own_gauge = Arc::clone(&gauge);
    crate::process::spawn_vital("queue".to_owned(), move || run(queue, &inbox, &replicas, &own_gauge))?;
    Ok((dispatch, gauge))
}

fn run(
    mut queue: Queue<(u64, TicketReply)>,
    inbox: &Receiver<QueueMessage>,
    replicas: &ArcSwap<Replicas>,
    gauge: &QueueGauge,
) {
    let mut tickets = HashMap::new();
    loop {
        let wait = match queue.next_deadline() {
            Some(deadline) => deadline.saturating_sub(clock::now()),
            None => IDLE_WAIT,
        };
        let first = inbox.recv_timeout(wait).ok();
        let snapshot = replicas.load();
        queue.set_max_tickets(gauge.limit.load(Relaxed));
        for message in first.into_iter().chain(inbox.try_iter().take(MAX_BATCH)) {
            match message {
                QueueMessage::Ticket { number, request, reply } => {
                    let ticket = queue.handle_ticket(*request, (number, reply), clock::now());
                    tickets.insert(number, ticket);
                }
                QueueMessage::Cancel { number } => {
                    if let Some(ticket) = tickets.remove(&number) {
                        queue.handle_cancel(ticket);
                    }
                }
                QueueMessage::Wake => {}
                QueueMessage::Close => return,
            }
        }
        for ((number, reply), outcome) in queue.poll(&snapshot.candidates, clock::now()) {
            tickets.remove(&number);
            // If the client has left, the grant is dropped here, which releases it.
            let _ = reply.send(outcome);
        }
        gauge.waiting.store(queue.len(), Relaxed);
    }
}
