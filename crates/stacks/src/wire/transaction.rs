//! Transactions.

use super::{
    Bytes, Malformed, c32,
    clarity::{Value, within_limit},
};

/// A decoded transaction.
#[derive(Clone, Debug, PartialEq)]
pub struct Transaction<'a> {
    /// Who made it.
    pub origin: Spender,
    /// Who pays for it, if another.
    pub sponsor: Option<Spender>,
    /// 1 on chain only, 2 off chain only, 3 any.
    pub anchor_mode: u8,
    /// 1 allow, 2 deny, 3 originator.
    pub post_condition_mode: u8,
    /// What it may move.
    pub post_conditions: Vec<PostCondition>,
    /// What it does.
    pub payload: Payload<'a>,
}

/// One who signed a transaction.
#[derive(Clone, Debug, PartialEq)]
pub struct Spender {
    /// Their address.
    pub address: String,
    /// Their nonce.
    pub nonce: u64,
    /// The fee that they pay, in micro-STX.
    pub fee: u64,
}

/// A limit on what a transaction may move.
#[derive(Clone, Debug, PartialEq)]
pub struct PostCondition {
    /// `stx`, `ft`, `nft`, `staking` or `pox`.
    pub kind: &'static str,
    /// An address, a contract, or `origin`.
    pub principal: String,
    /// The asset, as `ADDRESS.contract::name`, for `ft` and `nft`.
    pub asset_identifier: Option<String>,
    /// The token, for `nft`.
    pub asset_value: Option<Value>,
    /// The comparison.
    pub code: u8,
    /// The amount, for `stx`, `ft` and `staking`.
    pub amount: Option<u64>,
}

/// What a transaction does.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "the fields are the chain's own")]
pub enum Payload<'a> {
    TokenTransfer {
        recipient: String,
        amount: u64,
        memo: [u8; 34],
    },
    SmartContract {
        name: &'a str,
        source: &'a [u8],
        clarity_version: Option<u8>,
    },
    /// `args` is the arguments' values one after another, and ends the transaction.
    ContractCall {
        contract_id: String,
        function_name: &'a str,
        args: &'a [u8],
    },
    PoisonMicroblock,
    /// `is_original` is true of the first form, which has no place for a recipient.
    Coinbase {
        alt_recipient: Option<String>,
        is_original: bool,
    },
    TenureChange {
        cause: u8,
    },
}

impl<'a> Transaction<'a> {
    /// Reads one whole transaction.
    pub fn decode(raw: &'a [u8]) -> Result<Self, Malformed> {
        let mut bytes = Bytes(within_limit(raw)?);
        let [version, _, _, _, _] = bytes.array()?;
        let is_mainnet = match version {
            0x00 | 0x80 => version == 0,
            _ => return Err(Malformed("its version is unknown")),
        };
        let (origin, sponsor) = match bytes.byte()? {
            4 => (spender(&mut bytes, is_mainnet)?, None),
            5 => (spender(&mut bytes, is_mainnet)?, Some(spender(&mut bytes, is_mainnet)?)),
            _ => return Err(Malformed("its kind of authorization is unknown")),
        };
        let [anchor_mode, post_condition_mode] = bytes.array()?;
        let post_conditions = post_conditions(&mut bytes)?;
        let payload = payload(&mut bytes)?;
        bytes.finish().map(|()| Self {
            origin,
            sponsor,
            anchor_mode,
            post_condition_mode,
            post_conditions,
            payload,
        })
    }
}

impl PostCondition {
    /// Reads a whole list, after its count.
    pub fn decode_list(raw: &[u8]) -> Result<Vec<Self>, Malformed> {
        let mut bytes = Bytes(within_limit(raw)?);
        let conditions = post_conditions(&mut bytes)?;
        bytes.finish().map(|()| conditions)
    }

    /// The name of its comparison.
    pub fn code_name(&self) -> Option<&'static str> {
        let names: &[_] = match self.code >> 4 {
            0 => &["", "sent_eq", "sent_gt", "sent_ge", "sent_lt", "sent_le"],
            1 => &["sent", "not_sent", "maybe_sent"],
            3 => &["will_not_perform", "may_perform", "will_perform"],
            _ => &[],
        };
        names.get(usize::from(self.code % 16)).copied().filter(|name| !name.is_empty())
    }
}

fn spender(bytes: &mut Bytes<'_>, is_mainnet: bool) -> Result<Spender, Malformed> {
    let (hash_mode, signer, nonce, fee) = (bytes.byte()?, bytes.array()?, bytes.number()?, bytes.number()?);
    match hash_mode {
        // The key's encoding, and a signature.
        0 | 2 => _ = bytes.slice(1 + 65)?,
        1 | 3 | 5 | 7 => {
            for _ in 0..bytes.count()? {
                // A key is 33 bytes on the wire even when it stands for an uncompressed one.
                let length = [33, 33, 65, 65]
                    .get(usize::from(bytes.byte()?))
                    .ok_or(Malformed("a multisig field is of an unknown kind"))?;
                bytes.slice(*length)?;
            }
            bytes.slice(2)?;
        }
        _ => return Err(Malformed("its hash mode is unknown")),
    }
    // Only a plain key hash has a single-signature address. A segwit key's is wrapped in a script.
    let version = match (is_mainnet, hash_mode) {
        (true, 0) => 22,
        (true, _) => 20,
        (false, 0) => 26,
        (false, _) => 21,
    };
    Ok(Spender { address: c32::address(version, &signer).expect("the version is below 32"), nonce, fee })
}

fn post_conditions(bytes: &mut Bytes<'_>) -> Result<Vec<PostCondition>, Malformed> {
    (0..bytes.count()?).map(|_| post_condition(bytes)).collect()
}

fn post_condition(bytes: &mut Bytes<'_>) -> Result<PostCondition, Malformed> {
    let kind = *["stx", "ft", "nft", "staking", "pox"]
        .get(usize::from(bytes.byte()?))
        .ok_or(Malformed("a post-condition is of an unknown kind"))?;
    let principal = match bytes.byte()? {
        1 => "origin".into(),
        2 => bytes.address()?,
        3 => bytes.contract_id()?,
        _ => return Err(Malformed("a post-condition's principal is of an unknown kind")),
    };
    let asset_identifier = matches!(kind, "ft" | "nft")
        .then(|| Ok(format!("{}::{}", bytes.contract_id()?, bytes.name()?)))
        .transpose()?;
    let asset_value = (kind == "nft").then(|| Value::read(bytes, 0)).transpose()?;
    let code = bytes.byte()?;
    let amount = matches!(kind, "stx" | "ft" | "staking").then(|| bytes.number()).transpose()?;
    Ok(PostCondition { kind, principal, asset_identifier, asset_value, code, amount })
}

fn principal(value: &Value) -> Result<String, Malformed> {
    match value.unwrapped() {
        Value::Principal(id) => Ok(id.clone()),
        _ => Err(Malformed("a recipient is not a principal")),
    }
}

fn payload<'a>(bytes: &mut Bytes<'a>) -> Result<Payload<'a>, Malformed> {
    Ok(match bytes.byte()? {
        0 => Payload::TokenTransfer {
            recipient: principal(&Value::read(bytes, 0)?)?,
            amount: bytes.number()?,
            memo: bytes.array()?,
        },
        tag @ (1 | 6) => {
            let clarity_version = (tag == 6).then(|| bytes.byte()).transpose()?;
            Payload::SmartContract { name: bytes.name()?, source: bytes.counted()?, clarity_version }
        }
        2 => {
            let (contract_id, function_name, count) = (bytes.contract_id()?, bytes.name()?, bytes.count()?);
            let args = bytes.0;
            (0..count).try_for_each(|_| Value::read(bytes, 0).map(drop))?;
            Payload::ContractCall { contract_id, function_name, args }
        }
        // Two microblock headers: a version, a sequence number, two hashes and a signature.
        3 => bytes.slice(2 * (1 + 2 + 32 + 32 + 65)).map(|_| Payload::PoisonMicroblock)?,
        tag @ (4 | 5 | 8) => {
            bytes.slice(32)?;
            let recipient =
                (tag != 4).then(|| Value::read(bytes, 0)).transpose()?.filter(|value| *value != Value::None);
            // A Nakamoto coinbase ends in its VRF proof.
            bytes.slice(if tag == 8 { 80 } else { 0 })?;
            Payload::Coinbase {
                alt_recipient: recipient.as_ref().map(principal).transpose()?,
                is_original: tag == 4,
            }
        }
        // Three consensus hashes, the last block's id and a count of blocks; the cause; a key's hash.
        7 => Payload::TenureChange { cause: bytes.slice(3 * 20 + 32 + 4 + 1 + 20)?[3 * 20 + 32 + 4] },
        _ => return Err(Malformed("its payload is of an unknown kind")),
    })
}
