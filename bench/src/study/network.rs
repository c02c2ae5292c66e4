//! Carries bulletins between gateways, as Redis does: each reads all that has arrived, unless it is resting.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use scheduler::Time;
use scheduler::gossip::Bulletin;

use super::router::Router;

#[derive(Clone, Copy)]
pub struct Link {
    /// From a bulletin's sending until it can be read.
    pub delay: Duration,
    /// The share that each reader misses.
    pub loss: f64,
}

impl Link {
    pub const USUAL: Self = Self { delay: Duration::from_millis(5), loss: 0.0 };
}

pub struct Network {
    link: Link,
    /// For each gateway.
    readers: Vec<Reader>,
    losses: fastrand::Rng,
}

#[derive(Clone, Default)]
struct Reader {
    /// With the time of arrival.
    inbox: VecDeque<(Time, Arc<Bulletin>)>,
    rests_until: Time,
}

impl Network {
    pub fn new(link: Link, gateways: usize, seed: u64) -> Self {
        Self { link, readers: vec![Reader::default(); gateways], losses: fastrand::Rng::with_seed(seed ^ 0x1055) }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.readers.iter().filter_map(Reader::next_read).min()
    }

    /// Lets each of the `routers` read and then send, if either is due.
    pub fn carry(&mut self, routers: &mut [Box<dyn Router>], now: Time) {
        for (index, router) in routers.iter_mut().enumerate() {
            let reader = &mut self.readers[index];
            if reader.next_read().is_some_and(|at| at <= now) {
                let arrived = reader.inbox.partition_point(|(at, _)| *at <= now);
                let bulletins = Vec::from_iter(reader.inbox.drain(..arrived).map(|(_, bulletin)| bulletin));
                reader.rests_until = now + router.handle_bulletins(&bulletins, now);
            }
            if let Some(bulletin) = router.poll_gossip(now) {
                self.send(index, Arc::new(bulletin), now);
            }
        }
    }

    fn send(&mut self, sender: usize, bulletin: Arc<Bulletin>, now: Time) {
        for (index, reader) in self.readers.iter_mut().enumerate() {
            if index != sender && self.losses.f64() >= self.link.loss {
                reader.inbox.push_back((now + self.link.delay, Arc::clone(&bulletin)));
            }
        }
    }
}

impl Reader {
    fn next_read(&self) -> Option<Time> {
        let (arrival, _) = self.inbox.front()?;
        Some(self.rests_until.max(*arrival))
    }
}
