//! An exchange whose factories make pools, and what a plain replay of it gives.

use crate::{Block, Content, SimLog, transfer};
use alloy_primitives::{Address, B256, I256, U256, address, keccak256};
use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock},
};

/// The first has the address of Uniswap V3's.
pub const FACTORIES: [Address; 2] = [
    address!("0x1f98431c8ad98523631ae4a59f267346ea31f984"),
    address!("0x00000000000000000000000000000000000fac02"),
];
/// The contract that lists factories.
pub const REGISTRY: Address = address!("0x0000000000000000000000000000000000011157");
/// The registry's event.
pub const LISTED: &str = "Listed(address indexed factory)";
/// A factory's event.
pub const POOL_CREATED: &str = "PoolCreated(address indexed token0, address indexed token1, uint24 indexed fee, int24 tickSpacing, address pool)";
/// A pool's event.
pub const SWAP: &str = "Swap(address indexed sender, address indexed recipient, int256 amount0, int256 amount1, \
                        uint160 sqrtPriceX96, uint128 liquidity, int24 tick)";

static TOPICS: LazyLock<[B256; 3]> = LazyLock::new(|| {
    [
        "Listed(address)",
        "PoolCreated(address,address,uint24,int24,address)",
        "Swap(address,address,int256,int256,uint160,uint128,int24)",
    ]
    .map(keccak256)
});

/// The same address for the same number.
pub fn pool(number: u64) -> Address {
    Address::from_word(crate::content::numbered(4, number))
}

/// The registry lists `factory`.
pub fn listed(factory: Address) -> SimLog {
    SimLog::new(REGISTRY, vec![TOPICS[0], factory.into_word()], Vec::new())
}

/// `factory` makes `pool`.
pub fn created(factory: Address, pool: Address) -> SimLog {
    let topics = vec![TOPICS[1], B256::with_last_byte(1), B256::with_last_byte(2), B256::with_last_byte(100)];
    SimLog::new(factory, topics, [B256::with_last_byte(60), pool.into_word()].concat())
}

/// A swap of `amount0` in `pool`.
pub fn swap(pool: Address, amount0: i128) -> SimLog {
    let amount = |number: i128| B256::from(I256::unchecked_from(number));
    let data =
        [amount(amount0), amount(amount0 / -3), amount(1 << 96), amount(1 << 70), amount(-200)].concat();
    SimLog::new(pool, vec![TOPICS[2], Address::with_last_byte(7).into_word(), pool.into_word()], data)
}

/// Blocks in which up to `pools` pools are made, some more than once, and swap whether or not they have been. A
/// stranger logs broken swaps, and a token its transfers.
pub fn exchange(pools: u64) -> Content {
    Arc::new(move |_, rng| {
        let count = rng.u64(..6);
        let log = |transaction_index| {
            let (factory, chosen) = (FACTORIES[rng.usize(..2)], pool(rng.u64(..pools)));
            let log = match rng.u8(..32) {
                0 => listed(factory),
                1..5 => created(factory, chosen),
                5 => SimLog { data: vec![1], ..swap(pool(pools), 1) },
                6..12 => transfer(crate::TOKEN, chosen, pool(rng.u64(..3)), U256::from(rng.u8(..))),
                _ => swap(chosen, rng.i128(..) >> rng.u32(20..127)),
            };
            SimLog { transaction_index, ..log }
        };
        (0..count).map(log).collect()
    })
}

/// One log that a replay takes.
#[derive(Clone, Debug, PartialEq)]
pub struct Taken {
    /// Its block's height.
    pub height: u64,
    /// Its index in the block.
    pub index: u64,
    /// Its block's time.
    pub time: u64,
    /// Its contract.
    pub contract: Address,
    /// The factory or the pool that it names.
    pub child: Address,
    /// A swap's first amount.
    pub amount0: I256,
}

/// The logs of the registry (0), a factory (1) or a pool (2), from each contract of `since` as of its height.
pub fn replay(
    blocks: &[Arc<Block>],
    level: usize,
    start_height: u64,
    since: &BTreeMap<Address, u64>,
) -> Vec<Taken> {
    let mut taken = Vec::new();
    for block in blocks.iter().filter(|block| block.height >= start_height) {
        let counts = |log: &&SimLog| {
            log.topics[0] == TOPICS[level]
                && since.get(&log.address).is_some_and(|since| *since <= block.height)
        };
        taken.extend(block.logs.iter().filter(counts).map(|log| Taken {
            height: block.height,
            index: log.log_index,
            time: block.timestamp,
            contract: log.address,
            child: Address::from_slice(if level == 0 { &log.topics[1][12..] } else { &log.data[44..64] }),
            amount0: log.data.first_chunk::<32>().map(|word| I256::from_be_bytes(*word)).unwrap_or_default(),
        }));
    }
    taken
}

/// Each child that `parents` name, and the first height at which one does.
pub fn children(parents: &[Taken]) -> BTreeMap<Address, u64> {
    parents.iter().rev().map(|parent| (parent.child, parent.height)).collect()
}
