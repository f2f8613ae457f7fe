//! Events as the types that alloy's `sol!` makes.

use super::{Intake, distribute};
use crate::{Log, LogFilter, Selector};
use alloy_primitives::{Address, B256};
use alloy_sol_types::{SolEvent, TopicList, abi::AbiDecoderConfig};
use counterfoil_core::{Decode, Events, Located, Position, records::Records};
use std::collections::BTreeMap;

/// A decoded event, and where it happened.
#[derive(Clone, Debug, PartialEq)]
pub struct Event<T> {
    /// The height of its block.
    pub block_number: u64,
    /// Its block's time, in seconds since 1970.
    pub block_timestamp: u64,
    /// Its transaction's hash.
    pub transaction_hash: B256,
    /// Its transaction's index in the block.
    pub transaction_index: u64,
    /// Its index in the block.
    pub log_index: u64,
    /// The contract that emitted it.
    pub contract_address: Address,
    /// The event's own fields.
    pub data: T,
}

impl<T: Send + Sync + 'static> Located for Event<T> {
    fn position(&self) -> Position {
        Position { height: self.block_number, index: self.log_index }
    }
}

type DecodeLog<T> = Box<dyn Fn(&Log<'_>) -> alloy_sol_types::Result<T> + Send + Sync>;

/// Several kinds of event, each turned into a `T`, such as an enum of your own.
pub struct EventSet<T> {
    intakes: Vec<Intake>,
    decoders: Vec<DecodeLog<T>>,
}

impl<T> Default for EventSet<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> EventSet<T> {
    /// A set with no events yet.
    pub fn new() -> Self {
        Self { intakes: Vec::new(), decoders: Vec::new() }
    }

    /// Adds the event `E` from `addresses`, or from every contract if there are none.
    pub fn with<E: SolEvent>(
        mut self,
        addresses: &[Address],
        wrap: impl Fn(E) -> T + Send + Sync + 'static,
    ) -> Self {
        let topic_count = E::TopicList::COUNT;
        let same_name = self.intakes.iter().filter(|intake| intake.name.starts_with(E::SIGNATURE)).count();
        let name =
            if same_name == 0 { E::SIGNATURE.into() } else { format!("{} {}", E::SIGNATURE, same_name + 1) };
        let selector = Selector::event(addresses.iter().copied(), E::SIGNATURE_HASH);
        self.intakes.push(Intake::new(&name, selector, topic_count));
        self.decoders.push(Box::new(move |log| {
            let config = AbiDecoderConfig::new()
                .validate(true)
                .validate_allow_trailing_bytes(true)
                .memory_limit(log.data.len() * 16 + 4096);
            E::decode_raw_log_with_config(log.topics.iter().copied(), log.data, config).map(&wrap)
        }));
        self
    }

    /// The logs that any event may take.
    pub fn filter(&self) -> LogFilter {
        LogFilter(self.intakes.iter().map(|intake| intake.selector.clone()).collect())
    }
}

impl<T: Send + Sync + 'static> Decode<Records> for EventSet<T> {
    type Batch = Events<Event<T>>;

    fn selections(&self) -> BTreeMap<String, String> {
        let selection = |intake: &Intake| {
            format!("{} topics, of {}", intake.topic_count, intake.selector.describe_addresses())
        };
        self.intakes.iter().map(|intake| (intake.name.clone(), selection(intake))).collect()
    }

    fn decode(&self, records: Records) -> Self::Batch {
        let (mut events, mut heap_bytes) = (Vec::with_capacity(records.record_count()), 0);
        let rejects = distribute(&records, &self.intakes, &|_, _, _| true, |place, header, log| {
            events.push(Event {
                block_number: header.height,
                block_timestamp: header.timestamp,
                transaction_hash: *log.transaction_hash,
                transaction_index: log.transaction_index,
                log_index: log.log_index,
                contract_address: *log.address,
                data: self.decoders[place](log).map_err(|error| error.to_string())?,
            });
            heap_bytes += log.data.len();
            Ok(())
        });
        Events { events, rejects, heap_bytes }
    }
}
