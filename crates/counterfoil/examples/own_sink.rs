//! Level 2: a sink for your own store. This one keeps USDC's count of transfers for each block in a JSON
//! file. The counts and the checkpoint share the file, so one rename moves both.
//!
//!     RPC_URL=https://… START_HEIGHT=20000300 SINK=counts.json cargo run --example own_sink

use counterfoil::{
    BoxError, Checkpoint, Error, Events, Pipeline, Result, Runner, Sink, async_trait,
    evm::{Event, EvmChain, Rpc},
    primitives::address,
    sol_types::sol,
};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, env, fs, io};

sol!(event Transfer(address indexed from, address indexed to, uint256 value););

#[derive(Serialize, Deserialize)]
struct Saved {
    checkpoint: Checkpoint,
    counts: BTreeMap<u64, u64>,
}

struct JsonFile {
    path: String,
    lock: fs::File,
}

impl JsonFile {
    fn read(&self) -> io::Result<Option<Saved>> {
        fs::exists(&self.path)?.then(|| Ok(serde_json::from_slice(&fs::read(&self.path)?)?)).transpose()
    }

    fn write(&self, saved: &Saved) -> io::Result<()> {
        let draft = format!("{}.draft", self.path);
        fs::write(&draft, serde_json::to_vec(saved)?)?;
        fs::File::open(&draft)?.sync_all()?;
        fs::rename(draft, &self.path)
    }

    fn update(&self, next: &Checkpoint, change: impl FnOnce(&mut BTreeMap<u64, u64>)) -> Result<()> {
        let saved =
            self.read().map_err(outage)?.filter(|saved| saved.checkpoint.sequence + 1 == next.sequence);
        let mut counts = saved.ok_or_else(|| Error::stale_writer(&next.pipeline))?.counts;
        change(&mut counts);
        self.write(&Saved { checkpoint: next.clone(), counts }).map_err(outage)
    }
}

/// The loop waits such an error out, and shows it in health.
fn outage(error: io::Error) -> Error {
    Error::Unavailable(error.to_string())
}

#[async_trait]
impl Sink for JsonFile {
    type Batch = Events<Event<Transfer>>;

    async fn load(&mut self, _pipeline: &str) -> Result<Option<Checkpoint>> {
        Ok(self.read().map_err(outage)?.map(|saved| saved.checkpoint))
    }

    async fn claim(&mut self, first: &Checkpoint) -> Result<()> {
        self.lock.try_lock().map_err(|_| Error::second_writer(&first.pipeline))?;
        match self.read().map_err(outage)? {
            Some(_) => Ok(()),
            None => self.write(&Saved { checkpoint: first.clone(), counts: BTreeMap::new() }).map_err(outage),
        }
    }

    async fn commit(&mut self, batch: Self::Batch, checkpoint: &Checkpoint) -> Result<()> {
        self.update(checkpoint, |counts| {
            batch.events.iter().for_each(|event| *counts.entry(event.block_number).or_default() += 1)
        })
    }

    async fn rollback(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.update(checkpoint, |counts| counts.retain(|height, _| *height < checkpoint.cursor().next_height))
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let usdc = address!("0xA0b86991c6218b36c1d19D4a2e9Eb0cE3606eB48");
    let transfers = Rpc::new(&env::var("RPC_URL")?)?.events::<Transfer>(&[usdc]);
    let path = env::var("SINK")?;
    let sink = JsonFile { lock: fs::File::create(format!("{path}.lock"))?, path };
    let pipeline = Pipeline::new("usdc", transfers, sink).start_height(env::var("START_HEIGHT")?.parse()?);
    Ok(Runner::new().pipeline(pipeline).run().await?)
}
