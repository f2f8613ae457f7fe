//! What simulated blocks hold.

use crate::{Content, SimLog, chain::random_word};
use alloy_primitives::{Address, B256, U256, address, b256};
use fastrand::Rng;
use std::{ops::RangeInclusive, sync::Arc};

/// The token whose transfers [`transfers`] makes. It has USDC's address, and its share of [`mainnet`].
pub const TOKEN: Address = address!("0xa0b86991c6218b36c1d19d4a2e9eb0ce3606eb48");
/// ERC-20's event.
pub const TRANSFER_SIGNATURE: &str = "Transfer(address indexed from, address indexed to, uint256 value)";
const TRANSFER: B256 = b256!("0xddf252ad1be2c89b69c2b068fc378daa952ba7f163c4a11628f55a4df523b3ef");

/// An ERC-20 transfer.
pub fn transfer(token: Address, from: Address, to: Address, value: U256) -> SimLog {
    SimLog::new(token, vec![TRANSFER, from.into_word(), to.into_word()], value.to_be_bytes_vec())
}

/// Blocks with some number of [`TOKEN`] transfers, each in its own transaction, among `accounts` accounts.
pub fn transfers(per_block: RangeInclusive<u64>, accounts: u64) -> Content {
    Arc::new(move |_, rng| {
        let count = rng.u64(per_block.clone());
        let log = |transaction_index| {
            let (from, to) = (numbered(1, rng.u64(..accounts)), numbered(1, rng.u64(..accounts)));
            let log = transfer(TOKEN, Address::from_word(from), Address::from_word(to), amount(rng));
            SimLog { transaction_index, ..log }
        };
        (0..count).map(log).collect()
    })
}

/// Blocks shaped like Ethereum's since the Merge, with `mean_logs` logs on average (about 320 there).
///
/// The shares of the busiest contracts and events, the numbers of topics, the lengths of data, and how
/// often contracts and accounts recur follow a sample of real blocks. The values are made up.
pub fn mainnet(mean_logs: u64) -> Content {
    Arc::new(move |_, rng| {
        let spread = [rng.f64(), rng.f64(), rng.f64()].iter().sum::<f64>() / 1.5;
        let count = (mean_logs as f64 * (0.4 + 0.54 * spread * spread)) as usize;
        let (mut logs, mut transaction_index) = (Vec::with_capacity(count), 0);
        let mut parties = [account(rng), account(rng)];
        while logs.len() < count {
            // A transaction that logs at all has 3.4 logs, which tend to name the same accounts.
            if rng.f64() < 1.0 / 3.4 {
                transaction_index += rng.u64(1..=2);
                parties = [account(rng), account(rng)];
            } else if rng.f64() < 0.55 {
                parties = [parties[1], account(rng)];
            }
            logs.push(SimLog { transaction_index, ..mainnet_log(rng, parties) });
        }
        logs
    })
}

fn mainnet_log(rng: &mut Rng, parties: [B256; 2]) -> SimLog {
    // The event, how many accounts it indexes, whether it indexes an id too, and its words of data.
    let (event, accounts, has_id, words) = match rng.u32(..1000) {
        0..417 => (TRANSFER, 2, false, 1),
        417..473 => (TRANSFER, 2, true, 0),
        473..552 => (numbered(2, 0), 2, false, 1),
        552..623 => (numbered(2, 1), 2, false, 4),
        623..691 => (numbered(2, 2), 0, false, 2),
        691..762 => (numbered(2, 3 + rng.u64(..2)), 1, false, 1),
        762..786 => (numbered(2, 5), 2, false, 5),
        786..795 => (numbered(2, 6), 2, false, 25),
        _ => {
            let rank = skewed(rng, 5000);
            let shape = &mut Rng::with_seed(rank);
            let (accounts, has_id) = [(0, false), (1, false), (2, false), (2, true)][shape.usize(..4)];
            (numbered(2, 7 + rank), accounts, has_id, [0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 16][shape.usize(..11)])
        }
    };
    // The busiest contracts are fungible tokens, whose events have no id.
    let address = match rng.u32(if has_id { 279 } else { 0 }..1000) {
        0..174 => Address::from_word(numbered(3, 0)),
        174..245 => Address::from_word(numbered(3, 1)),
        245..279 => TOKEN,
        279..530 => Address::from_word(numbered(3, 2 + skewed(rng, 100))),
        _ => Address::from_word(numbered(3, 100 + skewed(rng, 3000) * 100 + rng.u64(..100))),
    };
    let id = has_id.then(|| B256::from(U256::from(rng.u32(..100_000))));
    let mut data = Vec::with_capacity(words * 32);
    for _ in 0..words {
        let word = match rng.u32(..if words > 2 { 10 } else { 6 }) {
            0..6 => amount(rng).into(),
            6 => parties[rng.usize(..2)],
            _ => B256::ZERO,
        };
        data.extend_from_slice(word.as_slice());
    }
    SimLog::new(
        address,
        [event].into_iter().chain(parties.into_iter().take(accounts)).chain(id).collect(),
        data,
    )
}

/// An account as a topic: one of a few busy ones, or one of millions.
fn account(rng: &mut Rng) -> B256 {
    let number = if rng.f64() < 0.4 { skewed(rng, 20_000) } else { rng.u64(..10_000_000) };
    Address::from_word(numbered(1, number)).into_word()
}

/// A number below `bound`, where each order of magnitude is as likely as the next.
fn skewed(rng: &mut Rng, bound: u64) -> u64 {
    (bound as f64).powf(rng.f64()) as u64 - 1
}

/// The same random-looking word for the same kind and number.
pub(crate) fn numbered(kind: u64, number: u64) -> B256 {
    random_word(&mut Rng::with_seed(Rng::with_seed(kind << 56 | number).u64(..)))
}

fn amount(rng: &mut Rng) -> U256 {
    U256::from(rng.u128(..) >> rng.u32(40..108))
}
