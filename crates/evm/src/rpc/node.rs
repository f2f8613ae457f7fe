//! One endpoint, shared by every pipeline on its chain, and which chain that is.

use super::{
    Endpoint, RpcOptions,
    client::Client,
    credit::{Credit, Doubts},
    fault::{Fault, Kind},
    finality::Finality,
    head::Tip,
    headers::Headers,
    numbering::Numbering,
    polygon::StateSyncs,
    wire::quantity,
};
use counterfoil_core::Network;
use parking_lot::Mutex;
use serde_json::{Value, json, value::RawValue};
use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64},
    },
    time::Duration,
};
use tokio::{sync::watch, time::Instant};

/// Pipelines that start within this long of each other share one answer to which chain it is.
const IDENTITY_AGE: Duration = Duration::from_secs(5);
/// The ids that anvil, Hardhat, Ganache and `geth --dev` take by default.
const LOCAL_CHAIN_IDS: [u64; 2] = [31337, 1337];

pub(super) struct Node {
    pub client: Client,
    pub options: RpcOptions,
    pub headers: Headers,
    pub tip: Tip,
    pub finality: Mutex<Finality>,
    pub credit: Mutex<Credit>,
    /// Those of all the chain's endpoints.
    pub doubts: Arc<Doubts>,
    pub numbering: Mutex<Numbering>,
    /// The lowest height whose logs it is known to hold.
    pub held_from: AtomicU64,
    /// The lowest height at which it was probed for pruned logs, and showed no sign of any.
    pub probed_from: AtomicU64,
    pub state_syncs: Mutex<StateSyncs>,
    /// When its meter last kept refusing a block's receipts.
    pub receipts_refused_at: Mutex<Option<Instant>>,
    /// Whether a long backfill from it has been warned of.
    pub has_forecast: AtomicBool,
    pub has_given_receipts: AtomicBool,
    /// Set by its first answer.
    pub chain_id: OnceLock<u64>,
    identity: tokio::sync::Mutex<Option<(Network, Instant)>>,
    identity_doubted_at: Mutex<Option<Instant>>,
}

impl Node {
    pub fn new(
        endpoint: &Endpoint,
        options: &RpcOptions,
        doubts: Arc<Doubts>,
    ) -> counterfoil_core::Result<Self> {
        let news = watch::Sender::new(());
        Ok(Self {
            client: Client::new(endpoint, options.request_timeout, news.clone())?,
            options: options.clone(),
            headers: Headers::default(),
            tip: Tip::new(options.poll_interval, news),
            finality: Mutex::default(),
            credit: Mutex::default(),
            doubts,
            numbering: Mutex::default(),
            held_from: u64::MAX.into(),
            probed_from: u64::MAX.into(),
            state_syncs: Mutex::default(),
            receipts_refused_at: Mutex::default(),
            has_forecast: false.into(),
            has_given_receipts: false.into(),
            chain_id: OnceLock::new(),
            identity: Default::default(),
            identity_doubted_at: Mutex::default(),
        })
    }

    pub fn fault(&self, kind: Kind, what: &str) -> Fault {
        self.client.fault(kind, what)
    }

    pub fn is_local(&self) -> bool {
        self.chain_id.get().is_some_and(|id| LOCAL_CHAIN_IDS.contains(id))
    }

    /// A result as a tree, for small ones.
    pub fn read_value(&self, result: &RawValue) -> Result<Value, Fault> {
        serde_json::from_str(result.get()).map_err(|error| {
            self.fault(Kind::Broken, &format!("sent an answer that makes no sense: {error}"))
        })
    }

    pub async fn network(&self) -> Result<Network, Fault> {
        let mut identity = self.identity.lock().await;
        let doubted_at = *self.identity_doubted_at.lock();
        let is_fresh = |asked_at: Instant| asked_at.elapsed() < IDENTITY_AGE && Some(asked_at) > doubted_at;
        if let Some((network, _)) = identity.as_ref().filter(|(_, asked_at)| is_fresh(*asked_at)) {
            return Ok(network.clone());
        }
        let asked_at = Instant::now();
        let (id, genesis) = tokio::try_join!(self.ask_chain_id(), self.genesis())?;
        let network = Network { id: format!("{}:{id}", crate::KIND), genesis, ..Network::default() };
        Ok(identity.insert((network, asked_at)).0.clone())
    }

    async fn ask_chain_id(&self) -> Result<u64, Fault> {
        let read =
            |result: &RawValue| quantity(&self.read_value(result)?).ok_or_else(|| self.lacks_chain_id());
        match self.client.call("eth_chainId", &json!([]), read).await {
            Ok(Some(id)) => {
                self.chain_id.get_or_init(|| id);
                Ok(id)
            }
            Ok(None) => Err(self.lacks_chain_id()),
            // Once it has answered, the same refusal is more likely a passing fault of the provider's.
            Err(fault) if self.chain_id.get().is_some() => Err(fault.into_outage()),
            Err(fault) => Err(match fault.kind {
                Kind::Denied => fault.advising("Check the RPC URL and its key"),
                Kind::Broken | Kind::Refused => {
                    fault.advising("Check that it is up, and that this is its JSON-RPC URL")
                }
                _ => fault,
            }),
        }
    }

    fn lacks_chain_id(&self) -> Fault {
        self.fault(Kind::Broken, "has no chain id")
    }

    /// After any interruption, the same URL may lead to another chain.
    pub fn doubt_identity(&self) {
        *self.identity_doubted_at.lock() = Some(Instant::now());
    }

    /// Forgets what it said of its chain, which has since forked.
    pub fn forget_chain(&self) {
        self.doubt_identity();
        self.headers.forget_old();
        self.tip.expire();
    }
}

pub(super) fn hex(number: u64) -> Value {
    format!("{number:#x}").into()
}
