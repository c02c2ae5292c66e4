//! A queue that takes clients in turn, so that one client's flood delays another by one item.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv6Addr};

pub struct Turns<T> {
    /// None is empty.
    queues: HashMap<IpAddr, VecDeque<T>>,
    order: VecDeque<IpAddr>,
    length: usize,
    max_length: usize,
}

impl<T> Turns<T> {
    pub fn new(max_length: usize) -> Self {
        Self { queues: HashMap::new(), order: VecDeque::new(), length: 0, max_length }
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Beyond `max_length`, the client with the most items loses its newest.
    pub fn push(&mut self, client: IpAddr, item: T) {
        let client = network_of(client);
        let queue = self.queues.entry(client).or_default();
        if queue.is_empty() {
            self.order.push_back(client);
        }
        queue.push_back(item);
        self.length += 1;
        if self.length > self.max_length {
            self.drop_from_longest();
        }
    }

    fn drop_from_longest(&mut self) {
        let Some((&client, queue)) = self.queues.iter_mut().max_by_key(|(_, queue)| queue.len()) else { return };
        queue.pop_back();
        self.length -= 1;
        if queue.is_empty() {
            self.queues.remove(&client);
            self.order.retain(|other| *other != client);
        }
    }

    pub fn pop(&mut self) -> Option<T> {
        let client = self.order.pop_front()?;
        let queue = self.queues.get_mut(&client)?;
        let item = queue.pop_front();
        self.length -= 1;
        if queue.is_empty() {
            self.queues.remove(&client);
        } else {
            self.order.push_back(client);
        }
        item
    }
}

/// An IPv6 host can choose any address of its /64.
fn network_of(client: IpAddr) -> IpAddr {
    match client.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_from_one_network_neither_delays_nor_displaces_another_client() {
        let mut turns = Turns::new(4);
        for number in 0..100 {
            turns.push(format!("2001:db8::{number}").parse().unwrap(), number);
        }
        turns.push("192.0.2.1".parse().unwrap(), -1);
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| turns.pop())), [0, -1, 1, 2]);
        assert!(turns.is_empty() && turns.queues.is_empty());
    }

    #[test]
    fn many_clients_cannot_pass_the_bound() {
        let mut turns = Turns::new(4);
        for number in 0..100 {
            turns.push([192, 0, 2, number].into(), number);
        }
        assert_eq!(std::iter::from_fn(|| turns.pop()).count(), 4);
        assert!(turns.is_empty() && turns.queues.is_empty());
    }
}
