//! One core's private state.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use futures_channel::oneshot;

use super::door::Door;
use super::reading_time::ReadingTime;
use super::upstream::Upstreams;
use crate::gateway::{Gateway, Phase, ShardHandle};
use crate::reporting::record::{self, Record};
use crate::reporting::stats::Stats;
use crate::table::sign_in::Passes;

pub struct Shard {
    pub gateway: Arc<Gateway>,
    index: usize,
    pub upstreams: Upstreams,
    pub stats: Rc<RefCell<Stats>>,
    /// The last requests that ended, oldest first.
    pub latest: Rc<RefCell<VecDeque<Arc<Record>>>>,
    /// A private copy, since every token looks at the phase.
    pub phase: Cell<Phase>,
    /// Connections that are being told that there is no room for them.
    pub refusing: Cell<usize>,
    pub door: Door,
    pub reading_time: RefCell<ReadingTime>,
    pub passes: RefCell<Passes>,
    /// Connections that would make room, the longest idle first.
    spare: RefCell<BTreeMap<u128, oneshot::Sender<()>>>,
    next_id: Cell<u128>,
}

impl Shard {
    pub fn new(gateway: Arc<Gateway>, index: usize) -> std::io::Result<Rc<Self>> {
        let mut random = [0; 16];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        Ok(Rc::new(Self {
            upstreams: Upstreams::new(gateway.shards[index].settings.clone()),
            gateway,
            index,
            stats: Rc::default(),
            latest: Rc::default(),
            phase: Cell::new(Phase::Serving),
            refusing: Cell::new(0),
            door: Door::default(),
            reading_time: RefCell::default(),
            passes: RefCell::default(),
            spare: RefCell::default(),
            next_id: Cell::new(u128::from_le_bytes(random)),
        }))
    }

    pub fn handle(&self) -> &ShardHandle {
        &self.gateway.shards[self.index]
    }

    pub fn new_id(&self) -> u128 {
        let count = self.next_id.get();
        self.next_id.set(count.wrapping_add(1));
        record::new_id(SystemTime::now(), count)
    }

    /// Offers an idle connection's place, and ends when that is needed.
    pub async fn offer_place(&self) {
        let id = self.new_id();
        let (offer, needed) = oneshot::channel();
        self.change_spare(|spare| spare.insert(id, offer));
        scopeguard::defer!(self.change_spare(|spare| spare.remove(&id)));
        let _ = needed.await;
    }

    /// Closes the longest idle connection, if a new one has taken the shard over its limit.
    pub fn make_room(&self) {
        if self.handle().connections() > self.handle().settings.max_connections {
            self.change_spare(BTreeMap::pop_first);
        }
    }

    fn change_spare<T>(&self, change: impl FnOnce(&mut BTreeMap<u128, oneshot::Sender<()>>) -> T) {
        change(&mut self.spare.borrow_mut());
        self.handle().spare.store(self.spare.borrow().len(), Relaxed);
    }
}
