//! What one request has taken of its key's limits and its tenant's.

use scheduler::quota::{BucketKind, Standing};

use super::meter::Pledge;
use super::quota::Reservation;
use super::rate_headers::RateHeaders;

/// Dropped unsettled, the request has used nothing.
#[derive(Default)]
pub struct Holdings {
    reservations: Vec<Reservation>,
    pub pledges: Vec<Pledge>,
}

impl Holdings {
    pub(super) fn add(&mut self, reservation: Reservation) {
        self.reservations.push(reservation);
    }

    pub fn settle(self, used_tokens: u64) {
        for reservation in self.reservations {
            match reservation.kind() {
                BucketKind::Tokens => reservation.settle(used_tokens),
                BucketKind::Requests => reservation.settle(1),
            }
        }
    }

    /// Gives back what was reserved for one pool. The request still counts as one.
    pub fn leave_pool(&mut self) {
        self.reservations.retain(|reservation| reservation.kind() == BucketKind::Requests);
        self.pledges.clear();
    }

    /// Of a key's limit and its tenant's, the client is told the one with less left.
    pub fn write_standing(&self, out: &mut Vec<u8>) {
        let least_balance = |kind| {
            let balances = self.standings(kind).filter_map(|standing| standing.tokens);
            balances.min_by_key(|balance| balance.remaining_tokens)
        };
        let slots = self.standings(BucketKind::Tokens).filter_map(|standing| standing.slots);
        let headers = RateHeaders {
            tokens: least_balance(BucketKind::Tokens),
            slots: slots.min_by_key(|slots| slots.remaining),
            requests: least_balance(BucketKind::Requests),
        };
        headers.write(out);
    }

    fn standings(&self, kind: BucketKind) -> impl Iterator<Item = Standing> {
        self.reservations.iter().filter(move |reservation| reservation.kind() == kind).map(Reservation::standing)
    }
}
