//! Which logs are wanted.

use crate::Log;
use alloy_primitives::{Address, B256, hex, keccak256};
use serde_json::{Map, Value, json};
use std::{collections::BTreeSet, fmt};

/// The most selectors in a filter that comes from outside, and the most values in all of them.
const MOST_SELECTORS: usize = 1000;
const MOST_VALUES: usize = 200_000;
const TOPIC_KEYS: [&str; 4] = ["topic0", "topic1", "topic2", "topic3"];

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
        let topic = |place: usize| log.topics.get(place).map(<&B256>::from);
        allows(&self.addresses, Some(log.address))
            && self.topics.iter().enumerate().all(|(place, allowed)| allows(allowed, topic(place)))
    }

    /// The contracts, in words that stay the same for as long as the set does.
    pub(crate) fn describe_addresses(&self) -> String {
        match self.addresses.len() {
            0 => "every contract".into(),
            _ => describe(&self.addresses),
        }
    }
}

#[inline]
fn allows<T: Ord>(allowed: &BTreeSet<T>, value: Option<&T>) -> bool {
    match allowed.len() {
        0 => true,
        // Most sets have one value, and a test for equality needs no call.
        1 => allowed.first() == value,
        _ => value.is_some_and(|value| allowed.contains(value)),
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
pub(crate) fn describe<T: AsRef<[u8]>>(values: &BTreeSet<T>) -> String {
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

    /// Its JSON form: a list of objects, each with any of `address` and `topic0` to `topic3`.
    pub fn to_json(&self) -> String {
        let object = |selector: &Selector| {
            let topics = TOPIC_KEYS.iter().zip(&selector.topics).map(|(key, values)| (*key, json!(values)));
            let lists = [("address", json!(selector.addresses))].into_iter().chain(topics);
            lists.filter(|(_, list)| list[0].is_string()).collect::<Value>()
        };
        self.0.iter().map(object).collect::<Value>().to_string()
    }

    /// Reads the JSON form. One object may stand for a list of one, and so may one value.
    pub fn from_json(json: &str) -> Result<Self, String> {
        let filter: Value =
            serde_json::from_str(json).map_err(|error| format!("the filter is not JSON: {error}"))?;
        let objects = one_or_more(&filter, "the filter")?;
        if objects.len() > MOST_SELECTORS {
            return Err(format!("a filter may have up to {MOST_SELECTORS} selectors"));
        }
        let selector =
            |object: &Value| Selector::from_json(object.as_object().ok_or("a selector must be an object")?);
        let selectors: Vec<_> = objects.iter().map(selector).collect::<Result<_, _>>()?;
        let values = selectors.iter().map(|selector| {
            selector.addresses.len() + selector.topics.iter().map(BTreeSet::len).sum::<usize>()
        });
        if values.sum::<usize>() > MOST_VALUES {
            return Err(format!("a filter may have up to {MOST_VALUES} addresses and topics in all"));
        }
        Ok(Self(selectors))
    }
}

/// An empty list is refused: it reads as "none", yet leaving it out means "any".
fn one_or_more<'a>(value: &'a Value, name: &str) -> Result<&'a [Value], String> {
    let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    if values.is_empty() {
        Err(format!("{name} is an empty list. Leave it out to allow anything"))
    } else {
        Ok(values)
    }
}

impl Selector {
    fn from_json(object: &Map<String, Value>) -> Result<Self, String> {
        let mut selector = Self::default();
        for (key, values) in object.iter().filter(|(_, values)| !values.is_null()) {
            for value in one_or_more(values, &format!("`{key}`"))? {
                let text = value
                    .as_str()
                    .filter(|text| text.len() < 100)
                    .ok_or_else(|| format!("`{key}` must be hex strings"))?;
                match TOPIC_KEYS.iter().position(|topic| topic == key) {
                    Some(place) => {
                        let not_a_topic = |_| {
                            format!(
                                "`{key}`: `{text}` is not a topic. Write `0x` and 64 hex digits, with an address padded by zeros on the left"
                            )
                        };
                        selector.topics[place].insert(text.trim().parse().map_err(not_a_topic)?)
                    }
                    None if key == "address" => selector.addresses.insert(parse_address(text)?),
                    None => {
                        return Err(format!(
                            "a selector has no `{key}`; it has `address` and `topic0` to `topic3`"
                        ));
                    }
                };
            }
        }
        Ok(selector)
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
