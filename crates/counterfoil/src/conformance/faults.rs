//! A sink wrapped so that one of its calls goes wrong.

use counterfoil_core::{Checkpoint, Error, Result, Sink, SinkProfile, async_trait};
use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Poll,
};

/// The message of the error that stands for a crash.
pub(super) const CRASH: &str = "the conformance kit crashed this run";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Call {
    Claim,
    Commit,
    Rollback,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    None,
    /// The call is dropped when it has awaited this often, and the run ends.
    Crash {
        awaits: u32,
    },
    /// The call is dropped likewise, as by a time limit, and the run goes on with the same sink.
    Abandon {
        awaits: u32,
    },
    /// The call succeeds, but the loop hears of an outage.
    LoseReply,
}

pub(super) struct Faulty<K> {
    sink: K,
    call: Call,
    fault: Fault,
    pub struck: Arc<AtomicBool>,
}

impl<K> Faulty<K> {
    /// `fault` strikes the first call of the kind `call`.
    pub fn new(sink: K, call: Call, fault: Fault) -> Self {
        Self { sink, call, fault, struck: Arc::default() }
    }

    fn due(&mut self, call: Call) -> Fault {
        if call == self.call { std::mem::replace(&mut self.fault, Fault::None) } else { Fault::None }
    }
}

async fn strike(fault: Fault, struck: &AtomicBool, call: impl Future<Output = Result<()>>) -> Result<()> {
    let (mut awaits_left, error) = match fault {
        Fault::None => return call.await,
        Fault::Crash { awaits } => (awaits, Error::Refused(CRASH.into())),
        Fault::Abandon { awaits } => {
            (awaits, Error::Unavailable("the conformance kit gave up on this call".into()))
        }
        Fault::LoseReply => (u32::MAX, Error::Unavailable("the conformance kit lost this reply".into())),
    };
    let mut call = pin!(call);
    let finished = poll_fn(|context| match call.as_mut().poll(context) {
        Poll::Pending if awaits_left == 1 => Poll::Ready(None),
        poll => {
            awaits_left -= 1;
            poll.map(Some)
        }
    });
    match (finished.await, fault) {
        (None, _) | (Some(Ok(())), Fault::LoseReply) => {
            struck.store(true, Relaxed);
            Err(error)
        }
        (Some(outcome), _) => outcome,
    }
}

#[async_trait]
impl<K: Sink> Sink for Faulty<K> {
    type Batch = K::Batch;

    async fn load(&mut self, pipeline: &str) -> Result<Option<Checkpoint>> {
        self.sink.load(pipeline).await
    }

    async fn claim(&mut self, first: &Checkpoint) -> Result<()> {
        strike(self.due(Call::Claim), &self.struck, self.sink.claim(first)).await
    }

    async fn commit(&mut self, batch: K::Batch, checkpoint: &Checkpoint) -> Result<()> {
        strike(self.due(Call::Commit), &self.struck, self.sink.commit(batch, checkpoint)).await
    }

    async fn rollback(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        strike(self.due(Call::Rollback), &self.struck, self.sink.rollback(checkpoint)).await
    }

    fn profile(&self) -> SinkProfile {
        self.sink.profile()
    }
}
