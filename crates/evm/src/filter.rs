//! Which logs are wanted.

use crate::Log;
use alloy_primitives::{Address, B256, hex, keccak256};
use std::{collections::BTreeSet, fmt};

/// Logs that meet every condition given. An empty set is no condition.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector {
    /// The contracts.
    pub addresses: BTreeSet<Address>,
    /// The values allowed in each topic.
    pub topics: [BTreeSet<B256>; 4],
}

impl Selector {
    /// The event whose signature hashes to `topic0`, from `addresses`, or from every contract if there
    /// are none.
    pub fn event(addresses: impl IntoIterator<Item = Address>, topic0: B256) -> Self {
        let mut selector = Self { addresses: addresses.into_iter().collect(), ..Self::default() };
        selector.topics[0].insert(topic0);
        selector
    }

    /// Whether `log` is selected.
    #[inline]
    pub fn matches(&self, log: &Log<'_>) -> bool {
        let topic_matches = |(place, allowed): (usize, &BTreeSet<B256>)| {
            allowed.is_empty()
                || log.topics.get(place).is_some_and(|topic| allowed.contains(<&B256>::from(topic)))
        };
        self.topics.iter().enumerate().all(topic_matches)
            && (self.addresses.is_empty() || self.addresses.contains(log.address))
    }

    /// The contracts, in words that stay the same for as long as the set does.
    pub(crate) fn describe_addresses(&self) -> String {
        match self.addresses.len() {
            0 => "every contract".into(),
            _ => describe(&self.addresses),
        }
    }
}

/// Stored with receipts, so the wording is part of the stored format.
impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "logs of {}", self.describe_addresses())?;
        let mut conditions = self.topics.iter().enumerate().filter(|(_, allowed)| !allowed.is_empty());
        conditions.try_for_each(|(place, allowed)| write!(f, " with topic{place} {}", describe(allowed)))
    }
}

/// A few values in full, and many as a count and a digest.
fn describe<T: AsRef<[u8]>>(values: &BTreeSet<T>) -> String {
    if values.len() <= 3 {
        return values.iter().map(hex::encode_prefixed).collect::<Vec<_>>().join(" or ");
    }
    let joined: Vec<u8> = values.iter().flat_map(|value| value.as_ref().iter().copied()).collect();
    format!("a list of {} (digest {})", values.len(), hex::encode(&keccak256(joined)[..16]))
}

/// Logs that any of the selectors selects.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogFilter(pub Vec<Selector>);

impl LogFilter {
    /// Whether `log` is selected.
    #[inline]
    pub fn matches(&self, log: &Log<'_>) -> bool {
        self.0.iter().any(|selector| selector.matches(log))
    }
}

impl From<Selector> for LogFilter {
    fn from(selector: Selector) -> Self {
        Self(vec![selector])
    }
}

impl fmt::Display for LogFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let selectors: BTreeSet<_> = self.0.iter().map(Selector::to_string).collect();
        f.write_str(&Vec::from_iter(selectors).join(", and "))
    }
}

/// Reads an address as people paste it. Mixed case must be a correct EIP-55 checksum.
pub fn parse_address(text: &str) -> Result<Address, String> {
    let text = text.trim();
    let digits = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")).unwrap_or(text);
    let address = hex::decode_to_array(digits)
        .ok()
        .filter(|_| digits.len() == 40)
        .map(Address::new)
        .ok_or_else(|| {
            format!(
                "`{text}` is not an address. Write `0x` and 40 hex digits; this has {} characters after `0x`",
                digits.chars().count()
            )
        })?;
    let mixed_case = digits.contains(|c: char| c.is_ascii_lowercase())
        && digits.contains(|c: char| c.is_ascii_uppercase());
    if mixed_case && address.to_checksum(None)[2..] != *digits {
        return Err(format!(
            "`{text}` has a wrong checksum, so a digit is probably mistyped. Copy the address again, or write \
             it in lowercase if you are sure of it"
        ));
    }
    Ok(address)
}
