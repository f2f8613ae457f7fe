//! What a simulated user asks for, and how that changes.

use crate::fate::Fate;
use counterfoil_core::{
    Start,
    table::{Addend, Amount, ChainTables, Contracts, Coverage, Derived, Key, Latest, Sum, TablePlan},
};
use std::sync::Arc;

/// The table that the sum, the latest rows and the webhooks are of.
pub const MAIN: usize = 1;
pub const SUM: &str = "volume";
pub const LATEST: &str = "newest";

/// The three tables that a kind of chain has here.
pub struct Layout {
    /// The columns of a row's height, index and contract.
    pub columns: [&'static str; 3],
    pub tables: [Table; 3],
}

pub struct Table {
    pub name: &'static str,
    pub value_column: &'static str,
    /// Those that may be asked for, or `None` for the children of the first table.
    pub contracts: Option<Vec<String>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Scope {
    pub start_height: u64,
    /// How many of the table's contracts are asked for.
    pub contracts: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Config {
    /// The first is always there.
    pub tables: [Option<Scope>; 3],
    /// Whether its sink can have the next three.
    pub has_sql: bool,
    pub has_sum: bool,
    pub has_latest: bool,
    pub has_hook: bool,
    pub finalized_only: bool,
}

impl Config {
    /// The tables that `coverage` says are stored.
    pub fn covering(layout: &Layout, coverage: &Coverage) -> Self {
        let scope = |table: &Table| {
            let reach = coverage.0.get(table.name)?;
            let contracts = if let Contracts::Listed(list) = &reach.contracts { list.names.len() } else { 0 };
            Some(Scope { start_height: reach.start_height, contracts })
        };
        Self { tables: layout.tables.each_ref().map(scope), ..Self::default() }
    }

    /// Asks for more: a table, a contract, an earlier start, a sum or latest rows.
    pub fn grow(&mut self, fate: &Fate, layout: &Layout, tip_height: u64) {
        let table = if self.tables[0].is_none() { 0 } else { fate.pick(&[0, MAIN, MAIN, 2]) };
        match (&mut self.tables[table], fate.number(..4)) {
            (scope @ None, _) => {
                *scope = Some(Scope { start_height: fate.number(1..=tip_height + 2), contracts: 1 })
            }
            (Some(_), 0) if table == MAIN && self.has_sql => self.has_sum = true,
            (Some(_), 1) if table == MAIN && self.has_sql => self.has_latest = true,
            (Some(scope), 0..=2) => {
                scope.contracts = layout.tables[table].contracts.as_ref().map_or(1, Vec::len)
            }
            (Some(scope), _) => scope.start_height = fate.number(1..=scope.start_height),
        }
    }

    pub fn plan(&self, layout: &Layout, tables: Arc<dyn ChainTables>) -> TablePlan {
        let start = |(table, scope): (&Table, Option<Scope>)| {
            Some((table.name.into(), Start::Height(scope?.start_height)))
        };
        let starts = layout.tables.iter().zip(self.tables).filter_map(start).collect();
        let mut plan =
            TablePlan { tables, starts, derived: vec![], indexes: vec![], hooks: vec![], origin: None };
        let Table { name, value_column, .. } = layout.tables[MAIN];
        let Some(schema) = plan.schemas().into_iter().find(|schema| schema.name == name) else { return plan };
        let [contract, value] =
            [layout.columns[2], value_column].map(|name| schema.column(name).expect("a column"));
        let by = vec![Key { column: contract.clone(), period: None }];
        let latest = Latest::new(LATEST, &schema, by.clone()).expect("a key");
        let term = Addend {
            table: name.into(),
            by,
            amount: Amount::Of(value),
            is_subtracted: false,
            conditions: vec![],
        };
        let sum = Sum { name: SUM.into(), keys: vec![contract], terms: vec![term] };
        plan.derived.extend(self.has_sum.then_some(Derived::Sum(sum)));
        plan.derived.extend(self.has_latest.then_some(Derived::Latest(latest)));
        plan.hooks.extend(self.has_hook.then(|| (name.into(), "http://receiver".into())));
        plan
    }
}
