//! A run's agents, each of which sends its next turn when the last has ended.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use loadgen::workload::{Agent, AgentTurn, Agents, Request};
use scheduler::Time;

/// Agents are the second tenant, and whatever else arrives is the first's.
pub const AGENTS_TENANT: u32 = 1;

#[derive(Default)]
pub struct Crowd {
    members: Vec<Member>,
    due: BinaryHeap<Reverse<(Time, usize)>>,
    /// No turn begins after this.
    end: Time,
}

struct Member {
    agent: Agent,
    turn: AgentTurn,
    retries: u32,
}

/// What the world keeps with a turn's request.
#[derive(Clone, Copy)]
pub struct Sender {
    member: usize,
    pub session: u64,
    pub first_try: Time,
}

impl Crowd {
    pub fn new(agents: &Agents, end: Time) -> Self {
        let mut crowd = Self { end, ..Self::default() };
        for (index, mut agent) in agents.start().enumerate() {
            let turn = agent.next_turn();
            crowd.members.push(Member { agent, turn, retries: 0 });
            crowd.schedule(index, Time::ZERO);
        }
        crowd
    }

    pub fn next_due(&self) -> Option<Time> {
        self.due.peek().map(|Reverse((at, _))| *at)
    }

    pub fn is_active(&self, now: Time) -> bool {
        now < self.end
    }

    pub fn take_due(&mut self, now: Time) -> Option<(Request, Sender)> {
        if self.next_due()? > now {
            return None;
        }
        let Reverse((at, member)) = self.due.pop()?;
        let AgentTurn { session, request, .. } = &self.members[member].turn;
        let sender = Sender { member, session: *session, first_try: request.at };
        Some((Request { at, tenant: AGENTS_TENANT, ..request.clone() }, sender))
    }

    /// Says whether the turn is over, and will not be tried again.
    pub fn handle_end(&mut self, sender: Sender, is_served: bool, now: Time) -> bool {
        let member = &mut self.members[sender.member];
        if !is_served && member.retries < Agents::MAX_RETRIES {
            self.due.push(Reverse((now + Agents::backoff(member.retries), sender.member)));
            member.retries += 1;
            return false;
        }
        member.retries = 0;
        member.turn = member.agent.next_turn();
        self.schedule(sender.member, now);
        true
    }

    fn schedule(&mut self, member: usize, now: Time) {
        let turn = &mut self.members[member].turn;
        turn.request.at = now + turn.pause;
        if turn.request.at < self.end {
            self.due.push(Reverse((turn.request.at, member)));
        }
    }
}
