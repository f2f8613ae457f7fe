//! Sums and latest rows in ClickHouse. Each is a view on the tables of events, so it needs no undoing.

use super::{ledger, server::Server};
use crate::{
    shared::{quoted, quoted_list},
    sql::Dialect,
};
use counterfoil_core::{
    Checkpoint, Question, Result,
    table::{
        Addend, Amount, Column, ColumnType, Derived, Latest, RESERVED_PREFIX, Schema, Sum, TOTAL_COLUMN, hash,
    },
};
use std::{collections::BTreeMap, sync::Arc};

const DIALECT: Dialect = Dialect::ClickHouse;

/// Creates the views. One that the stored checkpoint does not have may be left from a start that was cut short.
pub(super) async fn create(
    server: &Server,
    first: &Checkpoint,
    stored: Option<&Checkpoint>,
    tables: &[Arc<Schema>],
) -> Result<()> {
    for derived in first.question.derived.iter().filter(|_| !tables.is_empty()) {
        let query = match derived {
            Derived::Sum(sum) => sum_query(server, sum),
            Derived::Latest(latest) => latest_query(server, latest, tables),
        };
        if stored.is_none_or(|stored| !stored.question.derived.contains(derived)) {
            ledger::check_owner(server, derived.name(), &first.pipeline).await?;
            server
                .execute(&format!(
                    "DROP TABLE IF EXISTS {}{} SYNC",
                    server.name(derived.name()),
                    server.on_cluster()
                ))
                .await?;
        }
        ledger::create_view(server, derived.name(), &query, Some(&first.pipeline)).await?;
    }
    Ok(())
}

/// Adds up the high and the low halves apart, so that a total beyond 256 bits shows as null, and never wraps.
fn sum_query(server: &Server, sum: &Sum) -> String {
    let half = "bitShiftLeft(toInt256(1), 128)";
    let term = |term: &Addend| {
        let (magnitude, sign) = match &term.amount {
            Amount::Constant(number) => {
                (format!("toUInt256({})", number.unsigned_abs()), number.signum().to_string())
            }
            Amount::Of(column) | Amount::Abs(column) => {
                let value = format!("assumeNotNull(t.{})", quoted(&column.name));
                let sign = if matches!(term.amount, Amount::Of(_)) {
                    format!("if({value} < 0, -1, 1)")
                } else {
                    "1".into()
                };
                (format!("toUInt256(abs({value}))"), sign)
            }
        };
        let sign = format!("toInt256({}{sign})", if term.is_subtracted { "0 - " } else { "" });
        let key = |(place, (key, column)): (usize, (_, &Column))| {
            format!(
                "CAST({}, '{}') AS _k{place}, ",
                DIALECT.key(key, "t."),
                ledger::type_name(column).replace('\'', "''")
            )
        };
        let keys = String::from_iter(term.by.iter().zip(&sum.keys).enumerate().map(key));
        let known = term.columns().map(|column| format!("t.{} IS NOT NULL", quoted(&column.name)));
        let conditions = term.conditions.iter().map(|(column, values)| {
            let value =
                |text: &String| DIALECT.cast(column.ty, &format!("unhex('{}')", const_hex::encode(text)));
            let holds = values.iter().map(|text| format!("t.{} = {}", quoted(&column.name), value(text)));
            format!("({})", Vec::from_iter(holds).join(" OR "))
        });
        format!(
            "SELECT {keys}{sign} * toInt256(bitShiftRight({magnitude}, 128)) AS _high, {sign} * toInt256(toUInt128({magnitude})) AS _low \
             FROM {} AS t WHERE {}",
            server.name(&term.table),
            Vec::from_iter(known.chain(conditions).chain(["1".into()])).join(" AND ")
        )
    };
    let terms = Vec::from_iter(sum.terms.iter().map(term)).join(" UNION ALL ");
    let keys = String::from_iter(
        sum.keys.iter().enumerate().map(|(place, key)| format!("_k{place} AS {}, ", quoted(&key.name))),
    );
    let groups = match Vec::from_iter((0..sum.keys.len()).map(|place| format!("_k{place}"))).join(", ") {
        groups if groups.is_empty() => "HAVING count() > 0".into(),
        groups => format!("GROUP BY {groups}"),
    };
    let high = format!("sum(_high) + intDiv(sum(_low) - toInt256(toUInt128(sum(_low))), {half})");
    let fits = format!("toInt256(toInt128({high})) = {high}");
    format!(
        "SELECT {keys}if({fits}, sum(_high) * {half} + sum(_low), NULL) AS {TOTAL_COLUMN} FROM ({terms}) {groups}"
    )
}

fn latest_query(server: &Server, latest: &Latest, tables: &[Arc<Schema>]) -> String {
    let table = tables.iter().find(|table| table.name == latest.table).expect("a checked table");
    let key = |name: &str| latest.keys.iter().position(|(key, _)| key == name);
    // As one tuple, so that a null in the newest row is not passed over for an older value.
    let row = format!(
        "argMax(tuple({}), ({}))",
        quoted_list(table.columns.iter().map(|column| &column.name)),
        quoted_list(table.key_names())
    );
    let column = |(name, place): (&String, usize)| match key(name) {
        Some(key) => format!("_k{key} AS {}", quoted(name)),
        None => format!("_row.{place} AS {}", quoted(name)),
    };
    let periods = latest.keys.iter().filter(|(_, key)| key.period.is_some()).map(|(name, _)| name);
    let columns =
        Vec::from_iter(table.columns.iter().map(|column| &column.name).chain(periods).zip(1..).map(column));
    let parts = |show: &dyn Fn(usize, String) -> String, joint| {
        Vec::from_iter(
            latest.keys.iter().enumerate().map(|(place, (_, key))| show(place, DIALECT.key(key, ""))),
        )
        .join(joint)
    };
    format!(
        "SELECT {} FROM (SELECT {}, {row} AS _row FROM {} WHERE {} GROUP BY {})",
        columns.join(", "),
        parts(&|place, value| format!("assumeNotNull({value}) AS _k{place}"), ", "),
        server.name(&latest.table),
        parts(&|_, value| format!("{value} IS NOT NULL"), " AND "),
        parts(&|place, _| format!("_k{place}"), ", "),
    )
}

/// Each skipping index by its name, with its ledger and its definition. A view takes none.
pub(super) fn indexes(question: &Question) -> BTreeMap<String, (String, String)> {
    let of_events =
        question.indexes.iter().filter(|index| question.tables.iter().any(|table| table.name == index.table));
    let define = |table: &str, column: &Column| {
        let kind = if column.ty == ColumnType::Text { "bloom_filter" } else { "minmax" };
        let name =
            format!("{RESERVED_PREFIX}index_{:016x}", hash(format!("{table} {}", column.name).as_bytes()));
        (name, (ledger::name(table), format!("{} TYPE {kind} GRANULARITY 1", quoted(&column.name))))
    };
    of_events.flat_map(|index| index.columns.iter().map(|column| define(&index.table, column))).collect()
}

/// Adds the indexes that are missing. The server builds them for the older rows in the background.
pub(super) async fn create_indexes(server: &Server, question: &Question) -> Result<()> {
    for (name, (ledger, definition)) in indexes(question) {
        let sql = format!(
            "SELECT 1 FROM system.data_skipping_indices WHERE {} AND name = '{name}'",
            server.is_table("table", &ledger)
        );
        if server.row::<u8>(&sql).await?.is_none() {
            let table = server.name(&ledger);
            server.execute(&format!("ALTER TABLE {table} ADD INDEX IF NOT EXISTS {name} {definition}, MATERIALIZE INDEX {name}")).await?;
        }
    }
    Ok(())
}
