//! A filter as a node is asked for it, and as a block's bloom sees it.

use super::wire::BlockHeader;
use crate::{Log, LogFilter, Selector};
use alloy_primitives::{Address, B256, keccak256};
use serde_json::{Map, Value, json};
use std::collections::{BTreeMap, BTreeSet};

/// Where calls must be plain, up to this many addresses get a call each.
const MOST_ADDRESSES_ASKED_SINGLY: usize = 16;
/// A hit of a bloom that chance would give less often than this is taken to be true.
const RARE_CHANCE: f64 = 0.001;

/// How a filter's selectors are put together into calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Grouping {
    /// One call for those that name contracts, and one for those that do not. It may fetch more than is wanted.
    #[default]
    Merged,
    /// One call for each set of topics.
    ByTopics,
    /// No list of alternatives, which some nodes answer wrongly.
    Plain,
}

/// What one call of `eth_getLogs` selects.
pub(super) struct LogQuery {
    pub selector: Selector,
    selection: Map<String, Value>,
    /// For each of its conditions, the three bits in a bloom of each value allowed.
    conditions: Vec<Vec<[u16; 3]>>,
}

/// What a header says of a query's logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Hint {
    /// Its bloom rules them out.
    None,
    /// It has no bloom to go by.
    Unknown,
    /// Its bloom allows them, as it often would by chance.
    Possible,
    /// Its bloom allows them, and is too sparse for that to be chance.
    Likely,
}

impl LogQuery {
    /// Calls that cover `filter`.
    pub fn covering(filter: &LogFilter, addresses_per_call: usize, grouping: Grouping) -> Vec<Self> {
        // The contracts that go with each set of topics, apart from those sets that go with every contract.
        let mut groups = BTreeMap::<(bool, [BTreeSet<B256>; 4]), BTreeSet<Address>>::new();
        for selector in &filter.0 {
            let is_named = !selector.addresses.is_empty();
            let alike = filter.0.iter().filter(|other| other.addresses.is_empty() != is_named);
            let sets = match grouping {
                Grouping::Merged => match groups.keys().find(|(named, _)| *named == is_named) {
                    Some((_, topics)) => vec![topics.clone()],
                    None => vec![merged_topics(alike)],
                },
                Grouping::ByTopics => vec![selector.topics.clone()],
                Grouping::Plain => plain_topics(selector),
            };
            for topics in sets {
                groups.entry((is_named, topics)).or_default().extend(&selector.addresses);
            }
        }
        let mut queries = Vec::new();
        for ((is_named, topics), addresses) in groups {
            let is_singly = grouping == Grouping::Plain && addresses.len() <= MOST_ADDRESSES_ASKED_SINGLY;
            let addresses = Vec::from_iter(addresses);
            let lists = addresses.chunks(if is_singly { 1 } else { addresses_per_call });
            for list in lists.chain((!is_named).then_some(&[][..])) {
                queries.push(Self::new(Selector {
                    addresses: list.iter().copied().collect(),
                    topics: topics.clone(),
                }));
            }
        }
        queries
    }

    pub fn new(selector: Selector) -> Self {
        let mut topics =
            Vec::from_iter(selector.topics.iter().map(|allowed| (!allowed.is_empty()).then_some(allowed)));
        while topics.pop_if(|allowed| allowed.is_none()).is_some() {}
        let lists = [("address", json!(selector.addresses)), ("topics", json!(topics))].into_iter();
        let selection = lists.filter(|(_, list)| list.get(0).is_some()).map(|(key, list)| (key.into(), list));
        let of_topics =
            selector.topics.iter().map(|allowed| allowed.iter().map(|topic| bloom_bits(&topic.0)).collect());
        let of_addresses =
            Vec::from_iter(selector.addresses.iter().map(|address| bloom_bits(address.as_slice())));
        let conditions = of_topics.chain([of_addresses]).filter(|allowed| !allowed.is_empty()).collect();
        Self { selection: selection.collect(), conditions, selector }
    }

    /// Every log.
    pub fn everything() -> Self {
        Self::new(Selector::default())
    }

    /// The same contracts' every log, if it names contracts and a list of topics.
    pub fn without_topics(&self) -> Option<Self> {
        let Selector { addresses, topics } = &self.selector;
        let is_narrower = !addresses.is_empty() && topics.iter().any(|allowed| allowed.len() > 1);
        is_narrower.then(|| Self::new(Selector { addresses: addresses.clone(), ..Selector::default() }))
    }

    /// Whether [`Grouping::Plain`] would ask in just this way.
    pub fn is_plain(&self) -> bool {
        let Selector { addresses, topics } = &self.selector;
        !(2..=MOST_ADDRESSES_ASKED_SINGLY).contains(&addresses.len())
            && topics.iter().all(|allowed| allowed.len() < 2)
    }

    /// The call's parameters, for the blocks that the object `scope` names.
    pub fn params(&self, scope: Value) -> Value {
        let mut params = scope;
        params.as_object_mut().expect("a scope is an object").extend(self.selection.clone());
        Value::Array(vec![params])
    }

    pub fn hint(&self, header: &BlockHeader) -> Hint {
        let bloom = match header.telling_bloom() {
            _ if header.is_null_round() => return Hint::None,
            Some(bloom) => bloom,
            None => return Hint::Unknown,
        };
        let allows = |allowed: &Vec<[u16; 3]>| allowed.iter().any(|bits| has_bits(bloom, bits));
        if *bloom == [0; 256] || !self.conditions.iter().all(allows) {
            return Hint::None;
        }
        let fill = f64::from(bloom.iter().map(|byte| byte.count_ones()).sum::<u32>()) / 2048.0;
        let fewest_values = self.conditions.iter().map(Vec::len).min().unwrap_or(0);
        if fill.powi(3) * (fewest_values as f64) < RARE_CHANCE && fill < 1.0 {
            Hint::Likely
        } else {
            Hint::Possible
        }
    }
}

/// Whether `bloom` has `log` in it.
pub(super) fn is_in_bloom(log: &Log<'_>, bloom: &[u8; 256]) -> bool {
    let values = log.topics.iter().map(|topic| &topic[..]).chain([log.address.as_slice()]);
    values.map(bloom_bits).all(|bits| has_bits(bloom, &bits))
}

fn bloom_bits(value: &[u8]) -> [u16; 3] {
    let hash = keccak256(value);
    [0, 2, 4].map(|at| u16::from_be_bytes([hash[at], hash[at + 1]]) % 2048)
}

fn has_bits(bloom: &[u8; 256], bits: &[u16; 3]) -> bool {
    bits.iter().all(|bit| bloom[255 - usize::from(bit / 8)] >> (bit % 8) & 1 == 1)
}

/// The narrowest topics that allow all that any of `selectors` does.
fn merged_topics<'a>(selectors: impl Iterator<Item = &'a Selector> + Clone) -> [BTreeSet<B256>; 4] {
    std::array::from_fn(|place| match selectors.clone().any(|selector| selector.topics[place].is_empty()) {
        true => BTreeSet::new(),
        false => selectors.clone().flat_map(|selector| &selector.topics[place]).copied().collect(),
    })
}

/// Topics with at most one value in each place, that together allow all that `selector` does.
fn plain_topics(selector: &Selector) -> Vec<[BTreeSet<B256>; 4]> {
    let singles =
        selector.topics.clone().map(|allowed| if allowed.len() > 1 { BTreeSet::new() } else { allowed });
    let with_event = |event: &B256| {
        let mut topics = singles.clone();
        topics[0] = [*event].into();
        topics
    };
    if selector.topics[0].is_empty() {
        vec![singles]
    } else {
        selector.topics[0].iter().map(with_event).collect()
    }
}
