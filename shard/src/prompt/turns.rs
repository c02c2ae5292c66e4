//! Long work that stops now and then, so that a worker can turn to another tenant's.
//!
//! Such work waits for nothing and wakes nobody: whoever polls it simply polls it again.

use std::task::{Context, Poll, Waker};

pub async fn give_way() {
    let mut has_stopped = false;
    std::future::poll_fn(|_| {
        if has_stopped {
            return Poll::Ready(());
        }
        has_stopped = true;
        Poll::Pending
    })
    .await
}

/// Does such work in one go.
pub fn finish<T>(work: impl Future<Output = T>) -> T {
    let mut work = std::pin::pin!(work);
    loop {
        if let Poll::Ready(output) = work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return output;
        }
    }
}
