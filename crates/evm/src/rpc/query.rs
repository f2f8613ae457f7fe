//! A filter as a node is asked for it, and as a block's bloom sees it.

use crate::{LogFilter, Selector};
use alloy_primitives::keccak256;
use serde_json::{Map, Value, json};
use std::{collections::BTreeSet, sync::Arc};

/// What one call of `eth_getLogs` selects.
pub(super) struct LogQuery {
    selection: Map<String, Value>,
    pub bloom_test: BloomTest,
}

impl LogQuery {
    /// Few calls that cover `filter` without fetching much more: one for the selectors that name contracts,
    /// unless those are too many, and one for the selectors that do not.
    pub fn covering(filter: &LogFilter, addresses_per_call: usize) -> Vec<Arc<Self>> {
        let (named, unnamed): (Vec<_>, Vec<_>) =
            filter.0.iter().partition(|selector| !selector.addresses.is_empty());
        let query = |selectors: &[&Selector], addresses| {
            let allowed =
                |place: usize| match selectors.iter().any(|selector| selector.topics[place].is_empty()) {
                    true => BTreeSet::new(),
                    false => selectors.iter().flat_map(|selector| &selector.topics[place]).copied().collect(),
                };
            Arc::new(Self::new(&Selector { addresses, topics: std::array::from_fn(allowed) }))
        };
        let addresses =
            Vec::from_iter(BTreeSet::from_iter(named.iter().flat_map(|selector| &selector.addresses)));
        let by_address = addresses
            .chunks(addresses_per_call)
            .map(|some| query(&named, some.iter().map(|address| **address).collect()));
        by_address.chain((!unnamed.is_empty()).then(|| query(&unnamed, BTreeSet::new()))).collect()
    }

    fn new(selector: &Selector) -> Self {
        let mut topics =
            Vec::from_iter(selector.topics.iter().map(|allowed| (!allowed.is_empty()).then_some(allowed)));
        while topics.pop_if(|allowed| allowed.is_none()).is_some() {}
        let lists = [("address", json!(selector.addresses)), ("topics", json!(topics))].into_iter();
        let selection = lists.filter(|(_, list)| list.get(0).is_some()).map(|(key, list)| (key.into(), list));
        Self { selection: selection.collect(), bloom_test: BloomTest::new(selector) }
    }

    /// The call's parameters, for the blocks that the object `scope` names.
    pub fn params(&self, scope: &Value) -> Value {
        let scope = scope.as_object().cloned().unwrap_or_default();
        json!([Value::from_iter(self.selection.clone().into_iter().chain(scope))])
    }
}

/// A selector as a bloom sees it: for each of its conditions, the three bits of each value allowed.
pub(super) struct BloomTest(Vec<Vec<[u16; 3]>>);

impl BloomTest {
    pub fn new(selector: &Selector) -> Self {
        let bits = |value: &[u8]| {
            let hash = keccak256(value);
            [0, 2, 4].map(|at| u16::from_be_bytes([hash[at], hash[at + 1]]) % 2048)
        };
        let topics =
            selector.topics.iter().map(|allowed| allowed.iter().map(|topic| bits(&topic.0)).collect());
        let conditions =
            topics.chain([Vec::from_iter(selector.addresses.iter().map(|address| bits(address.as_slice())))]);
        Self(conditions.filter(|allowed| !allowed.is_empty()).collect())
    }

    pub fn may_match(&self, bloom: &[u8; 256]) -> bool {
        let is_set = |bit: &u16| bloom[255 - usize::from(bit / 8)] >> (bit % 8) & 1 == 1;
        *bloom != [0; 256] && self.0.iter().all(|allowed| allowed.iter().any(|bits| bits.iter().all(is_set)))
    }
}
