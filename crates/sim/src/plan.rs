//! What a node allows, and profiles of real plans and nodes with their own limits, prices and words.

use std::time::Duration;
use tokio::time::Instant;

/// A JSON-RPC error, and the HTTP status that it has unless it is one of a batch.
#[derive(Clone, Debug)]
pub struct Refusal {
    /// Its HTTP status.
    pub status: u16,
    /// Its code.
    pub code: i64,
    /// Its words.
    pub message: String,
}

impl Refusal {
    /// One with the status 200.
    pub fn new(code: i64, message: impl Into<String>) -> Self {
        Self { status: 200, code, message: message.into() }
    }

    fn with_status(self, status: u16) -> Self {
        Self { status, ..self }
    }
}

/// A token bucket, which is charged call by call.
#[derive(Clone, Copy, Debug)]
pub struct Meter {
    /// How fast it is refilled.
    pub units_per_s: f64,
    /// How much it holds.
    pub capacity: f64,
    /// What `eth_getLogs`, `eth_getBlockReceipts` and any other call cost.
    pub prices: [f64; 3],
    /// What a call gets when it is empty.
    pub refusal: fn() -> Refusal,
}

impl Meter {
    /// What a call of `method` costs.
    pub fn price(&self, method: &str) -> f64 {
        self.prices
            [["eth_getLogs", "eth_getBlockReceipts"].iter().position(|own| *own == method).unwrap_or(2)]
    }
}

#[derive(Default)]
pub(crate) struct Bucket {
    /// What is missing from a full one, and since when.
    spent: Option<(f64, Instant)>,
    pub refusals: u64,
}

impl Bucket {
    pub fn charge(&mut self, meter: &Meter, method: &str) -> Result<(), Refusal> {
        let spent =
            self.spent.map_or(0.0, |(spent, at)| spent - at.elapsed().as_secs_f64() * meter.units_per_s);
        let spent = spent.max(0.0) + meter.price(method);
        if spent > meter.capacity {
            self.refusals += 1;
            return Err((meter.refusal)());
        }
        self.spent = Some((spent, Instant::now()));
        Ok(())
    }
}

/// Which blocks a node serves.
#[derive(Clone, Copy, Debug)]
pub enum History {
    /// Every one.
    All,
    /// This many of the newest. Any other gets a 403.
    Newest(u64),
    /// Those from this height on. Any other is said to be pruned.
    From(u64),
}

/// What a node allows, and how it answers.
#[derive(Clone, Copy, Debug)]
pub struct NodeLimits {
    /// The widest range of `eth_getLogs`.
    pub span_blocks: u64,
    /// What a wider one gets.
    pub span_refusal: fn(u64) -> Refusal,
    /// The most logs in one answer.
    pub results: usize,
    /// What a call for more gets.
    pub results_refusal: fn(usize) -> Refusal,
    /// An answer is cut at this many logs, with no error.
    pub silent_results: usize,
    /// Whether a range past the tip is answered with what there is, rather than refused.
    pub clamps_ranges: bool,
    /// The most calls in one batch.
    pub batch_calls: usize,
    /// Whether logs carry `blockTimestamp`.
    pub stamps_logs: bool,
    /// Whether generated headers have true blooms. If not, every bit is set, which is much cheaper.
    pub true_blooms: bool,
    /// How long each request takes.
    pub delay: Duration,
    /// What its calls are charged to.
    pub meter: Option<Meter>,
    /// Which blocks it serves.
    pub history: History,
}

impl Default for NodeLimits {
    fn default() -> Self {
        PLAIN
    }
}

const PLAIN: NodeLimits = NodeLimits {
    span_blocks: 10_000,
    span_refusal: |blocks| Refusal::new(-32602, format!("exceed maximum block range {blocks}")),
    results: 20_000,
    results_refusal: |logs| Refusal::new(-32005, format!("query returned more than {logs} results")),
    silent_results: usize::MAX,
    clamps_ranges: false,
    batch_calls: 1000,
    stamps_logs: true,
    true_blooms: true,
    delay: Duration::ZERO,
    meter: None,
    history: History::All,
};

const INFURA_METER: Meter = Meter {
    units_per_s: 4000.0,
    capacity: 4000.0,
    prices: [255.0, 1000.0, 80.0],
    refusal: || Refusal::new(429, "Too Many Requests").with_status(429),
};

const fn calls_a_second(calls: f64, refusal: fn() -> Refusal) -> Option<Meter> {
    Some(Meter { units_per_s: calls, capacity: calls, prices: [1.0; 3], refusal })
}

impl NodeLimits {
    /// Alchemy's free plan.
    pub const ALCHEMY_FREE: Self = Self {
        span_blocks: 10,
        span_refusal: |blocks| {
            let words = format!(
                "Under the Free tier plan, you can make eth_getLogs requests with up to a {blocks} block range."
            );
            Refusal::new(-32600, words).with_status(400)
        },
        meter: Some(Meter {
            units_per_s: 500.0,
            capacity: 5000.0,
            prices: [60.0, 500.0, 20.0],
            refusal: || {
                Refusal::new(429, "Your app has exceeded its compute units per second capacity.")
                    .with_status(429)
            },
        }),
        ..PLAIN
    };

    /// Infura's Developer plan.
    pub const INFURA: Self = Self {
        span_refusal: |blocks| Refusal::new(-32602, format!("range exceeds limit of {blocks}")),
        results: 10_000,
        meter: Some(INFURA_METER),
        ..PLAIN
    };

    /// Infura's free plan, whose bucket never holds enough for a block's receipts.
    pub const INFURA_FREE: Self =
        Self { meter: Some(Meter { units_per_s: 500.0, capacity: 500.0, ..INFURA_METER }), ..Self::INFURA };

    /// QuickNode's free plan.
    pub const QUICKNODE_FREE: Self = Self {
        span_blocks: 5,
        span_refusal: |blocks| {
            Refusal::new(-32615, format!("eth_getLogs is limited to a {blocks} range")).with_status(413)
        },
        meter: calls_a_second(15.0, || {
            Refusal::new(-32007, "15/second request limit reached").with_status(429)
        }),
        ..PLAIN
    };

    /// Chainstack's free plan.
    pub const CHAINSTACK_FREE: Self = Self {
        span_blocks: 100,
        span_refusal: |_| Refusal::new(-32602, "Block range limit exceeded."),
        meter: calls_a_second(25.0, || Refusal::new(-32005, "Too Many Requests").with_status(429)),
        history: History::Newest(127),
        ..PLAIN
    };

    /// geth, whose logs carried no times before 1.16.
    pub const OLD_GETH: Self =
        Self { span_blocks: u64::MAX, results: usize::MAX, clamps_ranges: true, stamps_logs: false, ..PLAIN };

    /// reth.
    pub const RETH: Self = Self {
        span_blocks: 100_000,
        span_refusal: |blocks| Refusal::new(-32602, format!("query exceeds max block range {blocks}")),
        results_refusal: |logs| Refusal::new(-32602, format!("query exceeds max results {logs}")),
        ..PLAIN
    };

    /// Erigon 3.4.
    pub const ERIGON: Self = Self {
        span_blocks: 1000,
        span_refusal: |blocks| {
            Refusal::new(
                -32602,
                format!("query block range exceeds server limit, narrow your filter: {blocks}"),
            )
        },
        results_refusal: |logs| {
            Refusal::new(-32602, format!("query returns too many logs, narrow your filter: {logs}"))
        },
        ..PLAIN
    };

    /// Besu.
    pub const BESU: Self = Self {
        span_blocks: 5000,
        span_refusal: |_| Refusal::new(-32005, "Requested range exceeds maximum RPC range limit"),
        ..PLAIN
    };

    /// Nethermind, on a machine where a range wider than this runs out of time.
    pub const NETHERMIND: Self = Self {
        span_blocks: 20_000,
        span_refusal: |_| Refusal::new(-32016, "eth_getLogs request was canceled due to enabled timeout."),
        results_refusal: |logs| {
            Refusal::new(-32005, format!("Too many logs requested. Max logs per response is {logs}."))
        },
        ..PLAIN
    };
}

/// The profiles that serve all of history, by name.
pub const PLANS: [(&str, NodeLimits); 9] = [
    ("Alchemy, free", NodeLimits::ALCHEMY_FREE),
    ("Infura, Developer", NodeLimits::INFURA),
    ("Infura, free", NodeLimits::INFURA_FREE),
    ("QuickNode, free", NodeLimits::QUICKNODE_FREE),
    ("geth before 1.16", NodeLimits::OLD_GETH),
    ("reth", NodeLimits::RETH),
    ("Erigon", NodeLimits::ERIGON),
    ("Besu", NodeLimits::BESU),
    ("Nethermind", NodeLimits::NETHERMIND),
];
