//! An EVM chain that is computed from a seed rather than stored, so that millions of blocks cost nothing.

use alloy_primitives::{Address, B256, Bloom};
use fastrand::Rng;
use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

const GENESIS_TIME: u64 = 1_700_000_000;

/// One log.
#[derive(Clone, Debug, Default)]
pub struct SimLog {
    /// The contract that emitted it.
    pub address: Address,
    /// Its topics.
    pub topics: Vec<B256>,
    /// Its data.
    pub data: Vec<u8>,
    /// Its transaction's index. The chain fills in the rest of a generated log's place.
    pub transaction_index: u64,
    /// Its transaction's hash.
    pub transaction_hash: B256,
    /// Its index in the block.
    pub log_index: u64,
}

impl SimLog {
    /// A log in a block's first transaction.
    pub fn new(address: Address, topics: Vec<B256>, data: Vec<u8>) -> Self {
        Self { address, topics, data, ..Self::default() }
    }
}

/// One block.
#[derive(Debug, Default)]
pub struct Block {
    /// Its height.
    pub height: u64,
    /// Its hash.
    pub hash: B256,
    /// Its parent's hash.
    pub parent_hash: B256,
    /// Seconds since 1970.
    pub timestamp: u64,
    /// Its logs.
    pub logs: Vec<SimLog>,
    /// The header as a real node gave it, for a recorded block.
    pub recorded_header: Option<serde_json::Value>,
    /// The logs as JSON, once a node has served them.
    pub(crate) rendered: OnceLock<crate::replies::Rendered>,
    pub(crate) bloom: OnceLock<Bloom>,
}

/// Makes the logs of the block at a height, from a generator seeded for that block on that branch.
pub type Content = Arc<dyn Fn(u64, &mut Rng) -> Vec<SimLog> + Send + Sync>;

#[derive(Clone)]
enum Run {
    Generated { branch: u64, content: Content },
    Stored(Arc<Block>),
}

/// The canonical blocks at one moment. To come back to a branch, keep a clone.
#[derive(Clone)]
pub struct Chain {
    /// The chain id.
    pub id: u64,
    /// The time of block 0, in seconds since 1970.
    pub genesis_time: u64,
    /// Generated blocks come `blocks_per_beat` in this many seconds.
    pub block_seconds: u64,
    /// 1, but for a chain that makes several blocks a second.
    pub blocks_per_beat: u64,
    /// How far behind the tip the `finalized` tag stays; `None` for a node with no such tag.
    pub finality_depth: Option<u64>,
    seed: u64,
    /// Each run with its first height. It lasts until the next, or the tip.
    runs: Vec<(u64, Run)>,
    tip_height: u64,
    /// Shared by clones, so that no two branches are alike.
    branches: Arc<AtomicU64>,
}

impl Chain {
    /// A chain of an empty genesis block, whose `finalized` tag stays 64 blocks behind.
    pub fn new(seed: u64) -> Self {
        let genesis = Run::Generated { branch: 0, content: Arc::new(|_, _| Vec::new()) };
        let runs = vec![(0, genesis)];
        Self {
            id: 777_001,
            genesis_time: GENESIS_TIME,
            block_seconds: 12,
            blocks_per_beat: 1,
            finality_depth: Some(64),
            seed,
            runs,
            tip_height: 0,
            branches: Arc::new(1.into()),
        }
    }

    /// A chain of these consecutive blocks, with nothing before them.
    pub(crate) fn of_blocks(blocks: Vec<Arc<Block>>) -> Self {
        let tip_height = blocks.last().expect("a chain has a block").height;
        let runs = blocks.into_iter().map(|block| (block.height, Run::Stored(block))).collect();
        Self { runs, tip_height, ..Self::new(0) }
    }

    /// The height of the oldest block.
    pub fn first_height(&self) -> u64 {
        self.runs[0].0
    }

    /// The height of the newest block.
    pub fn tip_height(&self) -> u64 {
        self.tip_height
    }

    /// The height of the `finalized` tag.
    pub fn finalized_height(&self) -> Option<u64> {
        Some(self.tip_height.saturating_sub(self.finality_depth?))
            .filter(|&height| height >= self.first_height())
    }

    /// Adds `count` blocks.
    pub fn mine(&mut self, count: u64, content: &Content) -> &mut Self {
        if count > 0 {
            let branch = self.branches.fetch_add(1, Relaxed);
            self.runs.push((self.tip_height + 1, Run::Generated { branch, content: content.clone() }));
            self.tip_height += count;
        }
        self
    }

    /// Adds `count` blocks with no logs.
    pub fn mine_empty(&mut self, count: u64) -> &mut Self {
        self.mine(count, &(Arc::new(|_, _: &mut Rng| Vec::new()) as Content))
    }

    /// Adds one block with `logs`.
    pub fn mine_logs(&mut self, logs: Vec<SimLog>) -> &mut Self {
        self.mine(1, &(Arc::new(move |_, _: &mut Rng| logs.clone()) as Content))
    }

    /// Removes the newest `depth` blocks. What is mined next is another branch.
    pub fn orphan(&mut self, depth: u64) -> &mut Self {
        self.tip_height -= depth;
        self.runs.retain(|(first_height, _)| *first_height <= self.tip_height);
        self
    }

    /// The same chain with every block kept in memory, so that serving it costs almost nothing.
    pub fn stored(&self) -> Self {
        Self { runs: self.blocks().map(|block| (block.height, Run::Stored(block))).collect(), ..self.clone() }
    }

    /// Every block, in order.
    pub fn blocks(&self) -> impl Iterator<Item = Arc<Block>> {
        (self.first_height()..=self.tip_height).filter_map(|height| self.block(height))
    }

    /// The block at `height`.
    pub fn block(&self, height: u64) -> Option<Arc<Block>> {
        let (branch, content) = match self.run(height)? {
            Run::Stored(block) => return Some(block.clone()),
            Run::Generated { branch, content } => (*branch, content),
        };
        let mut rng = self.rng(branch, height, 1);
        let mut logs = content(height, &mut rng);
        let mut transaction = None;
        for (log, log_index) in logs.iter_mut().zip(0..) {
            if transaction.is_none_or(|(index, _)| index != log.transaction_index) {
                transaction = Some((log.transaction_index, random_word(&mut rng)));
            }
            (log.log_index, log.transaction_hash) = (log_index, transaction.unwrap_or_default().1);
        }
        Some(Arc::new(Block { logs, ..self.header(height)? }))
    }

    /// The block at `height` without its logs, which is cheap to make.
    pub(crate) fn header(&self, height: u64) -> Option<Block> {
        Some(Block {
            height,
            hash: self.hash(height)?,
            parent_hash: height.checked_sub(1).and_then(|parent| self.hash(parent)).unwrap_or_default(),
            timestamp: self.genesis_time + height * self.block_seconds / self.blocks_per_beat,
            ..Block::default()
        })
    }

    /// The hash of the block at `height`. A generated hash hides its height, for `height_of`.
    pub fn hash(&self, height: u64) -> Option<B256> {
        Some(match self.run(height)? {
            Run::Stored(block) => block.hash,
            Run::Generated { branch, .. } => {
                let mut hash = random_word(&mut self.rng(*branch, height, 0));
                let masked = height ^ half_words(&hash)[1];
                hash[..8].copy_from_slice(&masked.to_le_bytes());
                hash
            }
        })
    }

    /// The height of the canonical block with `hash`.
    pub fn height_of(&self, hash: B256) -> Option<u64> {
        let [masked, mask] = half_words(&hash);
        let stored = self.runs.iter().map(|(height, _)| *height);
        std::iter::once(masked ^ mask).chain(stored).find(|&height| self.hash(height) == Some(hash))
    }

    /// Whether the block at `height` is kept in memory.
    pub(crate) fn is_stored(&self, height: u64) -> bool {
        matches!(self.run(height), Some(Run::Stored(_)))
    }

    fn run(&self, height: u64) -> Option<&Run> {
        let place = self.runs.partition_point(|(first_height, _)| *first_height <= height).checked_sub(1)?;
        (height <= self.tip_height).then(|| &self.runs[place].1)
    }

    fn rng(&self, branch: u64, height: u64, purpose: u64) -> Rng {
        let mix = |seed: u64, value: u64| Rng::with_seed(seed ^ value).u64(..);
        Rng::with_seed([branch, height, purpose].into_iter().fold(mix(self.seed, 0), mix))
    }
}

fn half_words(hash: &B256) -> [u64; 2] {
    [0, 1].map(|half| u64::from_le_bytes(hash.as_chunks().0[half]))
}

pub(crate) fn random_word(rng: &mut Rng) -> B256 {
    let mut word = B256::ZERO;
    rng.fill(&mut word.0);
    word
}
