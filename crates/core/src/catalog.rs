//! What an index must be told about a chain's records: their terms, and what a filter means.

use crate::{
    Result, Source,
    records::{Record, Records},
};
use std::sync::Arc;

/// Something that a record can be looked up by, such as its contract. Terms are hashes, so two may
/// collide; that costs time and never gives a wrong answer, because [`Query::matches`] has the last word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Term(u64);

impl Term {
    /// How many bits a term has. Part of the index's stored format, as is the hash.
    pub const BITS: u32 = 40;

    /// The term for `value` in the field that the chain numbers `field`.
    #[inline]
    pub fn new(field: u8, value: &[u8]) -> Self {
        Self(xxhash_rust::xxh3::xxh3_64_with_seed(value, field.into()) >> (64 - Self::BITS))
    }

    /// The term for records that have both this term and `other`, where a catalog files the pair.
    #[inline]
    pub fn and(self, other: Self) -> Self {
        Self::new(u8::MAX, [self.0.to_le_bytes(), other.0.to_le_bytes()].as_flattened())
    }

    /// The term as a number.
    pub fn key(self) -> u64 {
        self.0
    }
}

/// The terms that a filter's records must have: any of the alternatives, each of which is all of some
/// groups, each of which is any of some terms. An alternative with no groups takes every record.
pub type Plan = Vec<Vec<Vec<Term>>>;

/// A filter, ready to run.
pub trait Query: Send + Sync {
    /// Where to look. It may find more than matches, but never less.
    fn plan(&self) -> Plan;

    /// Whether `record` is selected.
    fn matches(&self, record: Record<'_>) -> bool;
}

/// One kind of chain, and the part of it that an index holds.
pub trait Catalog: Send + Sync + 'static {
    /// The kind of chain, as a [`Network`](crate::Network)'s id begins. It names the form of the records.
    fn kind(&self) -> &'static str;

    /// Which records are held. Stored with the index, which is refused if this changes.
    fn scope(&self) -> String;

    /// Adds the terms of `record` to `terms`.
    fn terms(&self, record: Record<'_>, terms: &mut Vec<Term>);

    /// Whether `record` is kept raw because it did not decode. Such records count as rejects in health.
    fn is_unreadable(&self, _record: Record<'_>) -> bool {
        false
    }

    /// Reads a filter in the chain's JSON form. Fails with [`Error::Refused`](crate::Error::Refused) if
    /// it is malformed, or asks for records that are not held.
    fn query(&self, filter: &str) -> Result<Box<dyn Query>>;
}

/// An index, near or far: something that answers any filter of its chain.
pub trait Searchable: Send + Sync {
    /// The records of a chain of `kind` that match `filter`, which is in that chain's JSON form.
    /// `description` says the same in the words that receipts store.
    fn select(
        &self,
        kind: &'static str,
        filter: String,
        description: String,
    ) -> Arc<dyn Source<Batch = Records>>;
}
