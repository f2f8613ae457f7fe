//! Logs as an index files them.

use crate::{EvmChain, Log, LogFilter, LogSource, Selector};
use alloy_primitives::Address;
use counterfoil_core::{Catalog, Error, Plan, Query, Result, Searchable, Term, records::Record};

/// The kind of chain, as a network's id begins.
pub const KIND: &str = "evm";
/// Fields 0 to 3 are the topics.
const ADDRESS_FIELD: u8 = 4;
/// A selector's contracts and events are looked up as pairs unless that makes this many times the terms.
const MOST_EVENTS_PAIRED: usize = 4;

/// The logs that an index holds. Each is filed under its contract, each of its topics, and its contract
/// and first topic together, since nearly every filter asks for that pair.
#[derive(Clone, Debug)]
pub struct LogCatalog(Selector);

impl LogCatalog {
    /// The logs of `addresses`, or every log if there are none.
    pub fn new(addresses: impl IntoIterator<Item = Address>) -> Self {
        Self(Selector { addresses: addresses.into_iter().collect(), ..Selector::default() })
    }

    /// What the index's source must give it.
    pub fn filter(&self) -> LogFilter {
        self.0.clone().into()
    }

    /// Fails, saying why, unless every log that `filter` could match is held.
    pub fn covers(&self, filter: &LogFilter) -> Result<(), String> {
        let held = &self.0.addresses;
        for selector in filter.0.iter().filter(|_| !held.is_empty()) {
            let missing = match selector.addresses.difference(held).next() {
                Some(address) => format!("{address:#x}"),
                None if selector.addresses.is_empty() => "every contract".into(),
                None => continue,
            };
            return Err(format!(
                "the index does not hold the logs of {missing}, only those of {}. Name addresses that it holds",
                self.0.describe_addresses()
            ));
        }
        Ok(())
    }
}

impl Catalog for LogCatalog {
    fn kind(&self) -> &'static str {
        KIND
    }

    fn scope(&self) -> String {
        self.0.to_string()
    }

    fn terms(&self, record: Record<'_>, terms: &mut Vec<Term>) {
        let Some(log) = Log::read(record) else { return };
        let (address, first) = (Term::new(ADDRESS_FIELD, log.address.as_slice()), terms.len());
        terms.extend(log.topics.iter().zip(0..).map(|(topic, field)| Term::new(field, topic)));
        let pair = terms.get(first).map(|topic0| address.and(*topic0));
        terms.extend(pair.into_iter().chain([address]));
    }

    fn query(&self, filter: &str) -> Result<Box<dyn Query>> {
        let filter = LogFilter::from_json(filter).and_then(|filter| self.covers(&filter).map(|()| filter));
        Ok(Box::new(filter.map_err(Error::Refused)?))
    }
}

impl Query for LogFilter {
    fn plan(&self) -> Plan {
        let groups = |selector: &Selector| {
            let addresses =
                selector.addresses.iter().map(|address| Term::new(ADDRESS_FIELD, address.as_slice()));
            let topics = selector
                .topics
                .iter()
                .zip(0..)
                .map(|(values, field)| values.iter().map(|topic| Term::new(field, &topic.0)).collect());
            let mut groups: Vec<Vec<Term>> = [addresses.collect()].into_iter().chain(topics).collect();
            if !groups[0].is_empty() && (1..=MOST_EVENTS_PAIRED).contains(&groups[1].len()) {
                let events = std::mem::take(&mut groups[1]);
                groups[0] = groups[0]
                    .iter()
                    .flat_map(|address| events.iter().map(|event| address.and(*event)))
                    .collect();
            }
            groups.retain(|group| !group.is_empty());
            groups
        };
        self.0.iter().map(groups).collect()
    }

    #[inline]
    fn matches(&self, record: Record<'_>) -> bool {
        Log::read(record).is_some_and(|log| self.matches(&log))
    }
}

impl<T: Searchable> EvmChain for T {
    fn logs(&self, filter: LogFilter) -> LogSource {
        self.select(KIND, filter.to_json(), filter.to_string())
    }
}
