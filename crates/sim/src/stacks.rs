//! A Stacks node's pushes, made up.

use crate::chain::random_word;
use alloy_primitives::{B256, U256, hex};
use fastrand::Rng;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

/// A mainnet account, by the hash of its key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Account(pub [u8; 20]);

impl Account {
    /// The same account for the same number.
    pub fn numbered(number: u64) -> Self {
        Self(*random_word(&mut Rng::with_seed(number)).first_chunk().expect("32 bytes"))
    }

    /// Its c32check address, by long division.
    pub fn address(self) -> String {
        let payload =
            [&self.0[..], &Sha256::digest(Sha256::digest([&[22], &self.0[..]].concat()))[..4]].concat();
        let number = U256::from_be_slice(&payload);
        let digits = number
            .to_base_be(32)
            .map(|digit| char::from(b"0123456789ABCDEFGHJKMNPQRSTVWXYZ"[digit as usize]));
        format!(
            "SP{}{}",
            "0".repeat(payload.iter().take_while(|byte| **byte == 0).count()),
            digits.collect::<String>()
        )
    }
}

/// The account that deployed every simulated contract.
pub fn deployer() -> Account {
    Account::numbered(0)
}

/// The id of the deployer's contract called `name`.
pub fn contract(name: &str) -> String {
    format!("{}.{name}", deployer().address())
}

/// Clarity values in their wire form.
pub mod clarity {
    use super::Account;

    /// A `uint`.
    pub fn uint(number: u128) -> Vec<u8> {
        [&[1], &number.to_be_bytes()[..]].concat()
    }

    /// A `string-ascii`, or whatever bytes pose as one.
    pub fn ascii(text: impl AsRef<[u8]>) -> Vec<u8> {
        [&[13], &(text.as_ref().len() as u32).to_be_bytes()[..], text.as_ref()].concat()
    }

    /// An account, or its contract called `name`.
    pub fn principal(account: Account, name: Option<&str>) -> Vec<u8> {
        [
            &[if name.is_some() { 6 } else { 5 }, 22],
            &account.0[..],
            &name.map(super::name).unwrap_or_default(),
        ]
        .concat()
    }

    /// A tuple.
    pub fn tuple(fields: &[(&str, Vec<u8>)]) -> Vec<u8> {
        let body = fields.iter().flat_map(|(name, value)| [super::name(name), value.clone()].concat());
        [12].into_iter().chain((fields.len() as u32).to_be_bytes()).chain(body).collect()
    }
}

fn name(text: &str) -> Vec<u8> {
    [&[text.len() as u8], text.as_bytes()].concat()
}

/// A transaction, with its outcome.
#[derive(Clone, Debug)]
pub struct Tx {
    /// Its bytes.
    pub raw: Vec<u8>,
    /// Its result, as a Clarity value.
    pub result: Vec<u8>,
    /// Its status.
    pub status: &'static str,
    /// Each event's type, such as `ft_transfer_event`, and its object.
    pub events: Vec<(&'static str, Value)>,
}

impl Tx {
    /// A successful call of one of the deployer's contracts, with a single signature and no events yet.
    pub fn call(
        rng: &mut Rng,
        sender: Account,
        contract_name: &str,
        function: &str,
        args: &[Vec<u8>],
    ) -> Self {
        let signature: Vec<_> = std::iter::repeat_with(|| rng.u8(..)).take(65).collect();
        let auth = [
            &[4, 0],
            &sender.0[..],
            &rng.u64(..5000).to_be_bytes(),
            &rng.u64(180..9000).to_be_bytes(),
            &[0],
            &signature,
        ]
        .concat();
        let call = [
            &[2, 22],
            &deployer().0[..],
            &name(contract_name),
            &name(function),
            &(args.len() as u32).to_be_bytes(),
            &args.concat(),
        ]
        .concat();
        Self {
            raw: [&[0, 0, 0, 0, 1], &auth[..], &[3, 1, 0, 0, 0, 0], &call].concat(),
            result: vec![7, 3],
            status: "success",
            events: Vec::new(),
        }
    }

    /// Its id.
    pub fn id(&self) -> B256 {
        B256::from_slice(&sha2::Sha512_256::digest(&self.raw))
    }

    /// Adds an event.
    pub fn emitting(mut self, kind: &'static str, object: Value) -> Self {
        self.events.push((kind, object));
        self
    }

    /// Adds a print by the deployer's contract called `contract_name`.
    pub fn printing(self, contract_name: &str, value: &[u8]) -> Self {
        self.emitting("contract_event", json!({"contract_identifier": contract(contract_name), "topic": "print", "raw_value": hex::encode_prefixed(value)}))
    }
}

/// The marketplace's contract, and its function that makes a sale.
pub const MARKET: (&str, &str) = ("marketplace-v4", "purchase-asset");

/// A sale at the marketplace, with its five events.
pub fn purchase(rng: &mut Rng, item: u128) -> Tx {
    let [buyer, seller] = [(); 2].map(|()| Account::numbered(rng.u64(1..200_000)));
    let (price, collection) = (rng.u128(1_000_000..9_000_000_000), ["cats", "dogs", "owls"][rng.usize(..3)]);
    let (from, to) = (buyer.address(), seller.address());
    let sale = clarity::tuple(&[
        ("action", clarity::ascii("buy")),
        ("item-id", clarity::uint(item)),
        ("price", clarity::uint(price)),
    ]);
    let payment = |amount: u128, to: &str| json!({"asset_identifier": format!("{}::token", contract("token")), "sender": from, "recipient": to, "amount": amount.to_string()});
    let nft = json!({"asset_identifier": format!("{}::item", contract(collection)), "sender": to, "recipient": from, "raw_value": hex::encode_prefixed(clarity::uint(item))});
    Tx::call(
        rng,
        buyer,
        MARKET.0,
        MARKET.1,
        &[clarity::principal(deployer(), Some(collection)), clarity::uint(item)],
    )
    .emitting("ft_transfer_event", payment(price, &to))
    .emitting("ft_transfer_event", payment(price / 40, &deployer().address()))
    .emitting(
        "stx_transfer_event",
        json!({"sender": from, "recipient": to, "amount": (price / 1000).to_string(), "memo": ""}),
    )
    .emitting("nft_transfer_event", nft)
    .printing(MARKET.0, &sale)
}

/// One block.
#[derive(Clone, Debug)]
pub struct Block {
    /// Its height.
    pub height: u64,
    /// Its `index_block_hash`. Its `block_hash` is the same with every bit flipped.
    pub id: B256,
    /// Its parent's.
    pub parent_id: B256,
    /// The height of its Bitcoin block.
    pub burn_height: u64,
    /// Its transactions.
    pub txs: Vec<Tx>,
}

impl Block {
    /// A block with an unknown parent.
    pub fn first(rng: &mut Rng, height: u64, txs: Vec<Tx>) -> Self {
        Self {
            height,
            id: random_word(rng),
            parent_id: random_word(rng),
            burn_height: 900_000 + height / 10,
            txs,
        }
    }

    /// A child of this block. Ten blocks share a Bitcoin block.
    pub fn child(&self, rng: &mut Rng, txs: Vec<Tx>) -> Self {
        Self { parent_id: self.id, ..Self::first(rng, self.height + 1, txs) }
    }

    /// Its time, in seconds since 1970.
    pub fn time(&self) -> u64 {
        1_750_000_000 + self.height % 100_000_000 * 5
    }

    /// The body of its `/new_block`. As from a real node, the events are not in order.
    pub fn body(&self) -> Value {
        let cost = json!({"read_count": 12, "read_length": 9000, "runtime": 120_000, "write_count": 3, "write_length": 40});
        let tx = |(tx_index, tx): (usize, &Tx)| {
            json!({
                "txid": tx.id(), "tx_index": tx_index, "status": tx.status, "raw_tx": hex::encode_prefixed(&tx.raw),
                "raw_result": hex::encode_prefixed(&tx.result), "execution_cost": cost, "contract_interface": null,
                "burnchain_op": null, "vm_error": null, "microblock_hash": null, "microblock_sequence": null,
            })
        };
        let events = self.txs.iter().flat_map(|tx| std::iter::repeat(tx.id()).zip(&tx.events)).enumerate();
        let event = |(index, (txid, (kind, object))): (usize, (B256, &(&str, Value)))| json!({"txid": txid, "event_index": index, "committed": true, "type": kind, *kind: object});
        let mut events: Vec<_> = events.map(event).collect();
        Rng::with_seed(self.height).shuffle(&mut events);
        json!({
            "block_height": self.height, "index_block_hash": self.id, "parent_index_block_hash": self.parent_id,
            "block_hash": !self.id, "parent_block_hash": !self.parent_id, "block_time": self.time(),
            "burn_block_height": self.burn_height, "burn_block_hash": B256::from(U256::from(self.burn_height)), "burn_block_time": self.time() - 60,
            "transactions": self.txs.iter().enumerate().map(tx).collect::<Vec<_>>(), "events": events,
        })
    }
}
