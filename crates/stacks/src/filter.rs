//! Which records are wanted, and how an index files them.

use crate::{Entry, KIND, Kind};
use counterfoil_core::{BlockHash, Catalog, Error, Plan, Query, Result, Term, records::Record};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, fmt};

/// The most selectors in a filter that comes from outside, and the most values in all of them.
const MOST_SELECTORS: usize = 1000;
const MOST_VALUES: usize = 200_000;

/// Records that meet every condition given. An empty set is no condition.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
#[allow(missing_docs, reason = "the names are the index API's")]
pub struct Selector {
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub kind: BTreeSet<Kind>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub contract_id: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub function_name: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub asset_identifier: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub sender: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub recipient: BTreeSet<String>,
    /// A transaction's id, or either hash of a block.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<BlockHash>,
}

/// The places of the contract and the function among a record's facets, and the field numbers of the rest.
const CONTRACT: usize = 0;
const FUNCTION: usize = 1;
const KIND_FIELD: u8 = 5;
const ID_FIELD: u8 = 6;

/// What a record can be selected by, in the order of [`Selector::conditions`].
fn facets<'a>(entry: &Entry<'a>) -> [&'a str; 5] {
    match entry {
        Entry::Block(_) => [""; 5],
        Entry::Transaction(tx) => [tx.contract_id, tx.function_name, "", tx.sender, ""],
        Entry::Event(event) => [
            event.contract_id(),
            "",
            if event.kind.has_asset() { event.subject } else { "" },
            event.sender,
            event.recipient,
        ],
    }
}

fn ids<'a>(entry: &'a Entry<'a>) -> &'a [&'a [u8; 32]] {
    match entry {
        Entry::Block(hashes) => hashes,
        Entry::Transaction(tx) => std::slice::from_ref(&tx.tx_id),
        Entry::Event(_) => &[],
    }
}

/// Every facet is filed together with its record's kind, since every filter names one.
fn term(kind: Kind, facet: usize, value: &str) -> Term {
    Term::new(KIND_FIELD, &[kind as u8]).and(Term::new(facet as u8, value.as_bytes()))
}

impl Selector {
    /// Records of one kind.
    pub fn of(kind: Kind) -> Self {
        Self { kind: [kind].into(), ..Self::default() }
    }

    /// Only those of this contract, or of any that is also added.
    pub fn contract(mut self, id: &str) -> Self {
        self.contract_id.insert(id.to_owned());
        self
    }

    /// Only calls of this function, or of any that is also added.
    pub fn function(mut self, name: &str) -> Self {
        self.function_name.insert(name.to_owned());
        self
    }

    fn conditions(&self) -> [&BTreeSet<String>; 5] {
        [&self.contract_id, &self.function_name, &self.asset_identifier, &self.sender, &self.recipient]
    }

    /// The kinds that it allows.
    pub(crate) fn kinds(&self) -> impl Iterator<Item = Kind> {
        Kind::all().filter(|kind| self.allows(*kind))
    }

    fn allows(&self, kind: Kind) -> bool {
        self.kind.is_empty() || self.kind.contains(&kind)
    }

    /// Whether `record` is selected.
    pub fn matches(&self, record: Record<'_>) -> bool {
        if !Entry::kind_of(record).is_some_and(|kind| self.allows(kind)) {
            return false;
        }
        let has_conditions = self.id.is_some() || self.conditions().iter().any(|allowed| !allowed.is_empty());
        !has_conditions
            || Entry::read(record).is_some_and(|entry| {
                self.conditions()
                    .iter()
                    .zip(facets(&entry))
                    .all(|(allowed, value)| allowed.is_empty() || allowed.contains(value))
                    && self.id.is_none_or(|id| ids(&entry).contains(&&id.0))
            })
    }

    fn groups(&self, kind: Kind) -> Vec<Vec<Term>> {
        let group = |(facet, values): (usize, &BTreeSet<String>)| {
            values.iter().map(|value| term(kind, facet, value)).collect::<Vec<_>>()
        };
        let mut groups: Vec<_> = self.conditions().into_iter().enumerate().map(group).collect();
        if !groups[CONTRACT].is_empty() && (1..=4).contains(&groups[FUNCTION].len()) {
            let functions = std::mem::take(&mut groups[FUNCTION]);
            groups[CONTRACT] = groups[CONTRACT]
                .iter()
                .flat_map(|contract| functions.iter().map(|function| contract.and(*function)))
                .collect();
        }
        groups.retain(|group| !group.is_empty());
        groups.extend(self.id.map(|id| vec![Term::new(ID_FIELD, &id.0)]));
        groups.extend(groups.is_empty().then(|| vec![Term::new(KIND_FIELD, &[kind as u8])]));
        groups
    }
}

/// Records that any of the selectors selects.
#[derive(Clone, Debug, PartialEq)]
pub struct Filter(pub Vec<Selector>);

impl Filter {
    /// Its JSON form: a list of selectors.
    pub fn to_json(&self) -> String {
        serde_json::to_string(&self.0).expect("a filter is JSON")
    }
}

impl From<Selector> for Filter {
    fn from(selector: Selector) -> Self {
        Self(vec![selector])
    }
}

/// Stored with receipts, so the wording is part of the stored format.
impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let selectors: BTreeSet<_> =
            self.0.iter().map(|selector| Self::from(selector.clone()).to_json()).collect();
        f.write_str(&crate::tables::abridged(Vec::from_iter(selectors).join(" and ")))
    }
}

impl Query for Filter {
    fn plan(&self) -> Plan {
        let alternatives = |selector: &Selector| match *selector == Selector::default() {
            true => vec![Vec::new()],
            false => selector.kinds().map(|kind| selector.groups(kind)).collect(),
        };
        self.0.iter().flat_map(alternatives).collect()
    }

    fn matches(&self, record: Record<'_>) -> bool {
        self.0.iter().any(|selector| selector.matches(record))
    }
}

/// An index of a Stacks chain holds every block, transaction and event.
#[derive(Clone, Copy, Debug)]
pub struct StacksCatalog;

impl Catalog for StacksCatalog {
    fn kind(&self) -> &'static str {
        KIND
    }

    fn scope(&self) -> String {
        "every block, transaction and event".into()
    }

    fn terms(&self, record: Record<'_>, terms: &mut Vec<Term>) {
        let Some((kind, entry)) = Entry::kind_of(record).zip(Entry::read(record)) else { return };
        let facets = facets(&entry);
        terms.push(Term::new(KIND_FIELD, &[kind as u8]));
        terms.extend(
            facets
                .iter()
                .enumerate()
                .filter(|(_, value)| !value.is_empty())
                .map(|(facet, value)| term(kind, facet, value)),
        );
        terms.extend(
            (kind == Kind::ContractCall)
                .then(|| term(kind, CONTRACT, facets[CONTRACT]).and(term(kind, FUNCTION, facets[FUNCTION]))),
        );
        terms.extend(ids(&entry).iter().map(|id| Term::new(ID_FIELD, *id)));
    }

    fn is_unreadable(&self, record: Record<'_>) -> bool {
        Entry::kind_of(record) == Some(Kind::Unreadable)
    }

    fn query(&self, filter: &str) -> Result<Box<dyn Query>> {
        let selectors: Vec<Selector> = serde_json::from_str(filter)
            .map_err(|error| Error::Refused(format!("the filter is malformed: {error}")))?;
        let values = |selector: &Selector| {
            selector.kinds().count() * selector.conditions().map(BTreeSet::len).iter().sum::<usize>()
        };
        if !(1..=MOST_SELECTORS).contains(&selectors.len())
            || selectors.iter().map(values).sum::<usize>() > MOST_VALUES
        {
            return Err(Error::Refused(format!(
                "a filter has 1 to {MOST_SELECTORS} selectors, and up to {MOST_VALUES} values, counted once for each kind"
            )));
        }
        if selectors.iter().flat_map(Selector::conditions).any(|allowed| allowed.contains("")) {
            return Err(Error::Refused("a filter has an empty value".into()));
        }
        Ok(Box::new(Filter(selectors)))
    }
}
