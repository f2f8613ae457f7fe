//! Removing rows from ClickHouse, in whichever way a table's engine allows.

use super::{
    Session,
    fence::Fence,
    ledger::{Described, columns, describe},
    server::Server,
};
use crate::shared::{CHECKPOINTS, cannot_undo, literal, quoted, quoted_list};
use clickhouse::Client;
use counterfoil_core::{Cursor, Result};

/// What a rollback hook is given.
pub struct Rollback {
    pub(super) session: Session,
    client: Client,
    safe_cursor: Cursor,
}

impl Rollback {
    pub(super) fn new(session: Session, safe_cursor: Cursor) -> Self {
        Self { client: session.user_client(), session, safe_cursor }
    }

    /// The client.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Everything before this stays, and everything from its `next_height` on must go.
    pub fn safe_cursor(&self) -> Cursor {
        self.safe_cursor
    }

    /// Removes the rows of `table` whose `height_column` lies past the safe cursor: by cancelling them in
    /// a Collapsing engine, which materialized views can follow, and by deleting them in any other.
    pub async fn remove_rows_above(&self, table: &str, height_column: &str) -> Result<()> {
        check(&self.session.server, table, height_column).await?;
        self.remove(table, &format!("{} >= {}", quoted(height_column), self.safe_cursor.next_height)).await
    }

    /// Removes the rows that meet the SQL `condition`. Doing it again changes nothing.
    pub(super) async fn remove(&self, table: &str, condition: &str) -> Result<()> {
        let server = &self.session.server;
        let described =
            describe(server, table).await?.ok_or_else(|| cannot_undo(table, "there is no such table"))?;
        let Some(sign) = sign_column(&described) else {
            return self.remove_by_delete(table, condition).await;
        };
        let others =
            columns(server, table).await?.into_iter().map(|(name, _)| name).filter(|name| name != sign);
        let (table, others, sign) = (server.name(table), quoted_list(others), quoted(sign));
        server
            .execute(&format!(
                "INSERT INTO {table} ({others}, {sign}) SELECT {others}, -1 FROM
                 (SELECT {others}, sum({sign}) AS _standing FROM {table} WHERE {condition} GROUP BY {others} HAVING _standing > 0)
                 ARRAY JOIN range(toUInt64(_standing)) AS _copy"
            ))
            .await
    }

    async fn remove_by_delete(&self, table: &str, condition: &str) -> Result<()> {
        let Session { server, fence } = &self.session;
        let table = server.name(table);
        if server.row::<u8>(&format!("SELECT 1 FROM {table} WHERE {condition} LIMIT 1")).await?.is_none() {
            return Ok(());
        }
        // No constraint stops a DELETE, so this one deletes nothing if it arrives after a newer writer.
        let newest =
            format!("(SELECT max(epoch) FROM ({}))", Fence::epochs_sql(server, &fence.pipeline, CHECKPOINTS));
        server
            .execute(&format!(
                "DELETE FROM {table} WHERE {condition} AND {newest} = {} SETTINGS lightweight_deletes_sync = 2,
                 mutations_execute_subqueries_on_initiator = 1, allow_nondeterministic_mutations = 1",
                fence.epoch
            ))
            .await
    }
}

/// The sign column of a Collapsing engine: its first argument that is not a string.
fn sign_column(table: &Described) -> Option<&str> {
    let (_, arguments) = table.engine_full.split_once("CollapsingMergeTree(")?;
    let mut arguments = arguments.split_once(')')?.0.split(", ");
    Some(arguments.find(|argument| !argument.starts_with('\''))?.trim_matches('`'))
}

/// The name and the query of each materialized view that reads `table`.
pub(super) async fn dependent_views(server: &Server, table: &str) -> Result<Vec<(String, String)>> {
    let sql = format!(
        "SELECT name, as_select FROM system.tables WHERE engine = {} AND (database, name) IN
         (SELECT tupleElement(view, 1), tupleElement(view, 2) FROM system.tables
          ARRAY JOIN arrayZip(dependencies_database, dependencies_table) AS view WHERE {})",
        literal("MaterializedView"),
        server.is_table("name", table)
    );
    server.rows(&sql).await
}

/// Fails unless removing `table`'s rows by `height_column` would undo all that they did.
pub(super) async fn check(server: &Server, table: &str, height_column: &str) -> Result<()> {
    let refuse = |why: &str| Err(cannot_undo(table, why));
    let Some(described) = describe(server, table).await? else {
        return refuse("there is no such table. Create it in the handler's `setup`");
    };
    if columns(server, table).await?.iter().all(|(name, _)| name != height_column) {
        return refuse(&format!("it has no column `{height_column}`"));
    }
    let engine = described.engine.trim_start_matches("Replicated").trim_start_matches("Shared");
    let keeps_heights_apart = described.sorting_key.iter().any(|column| column == height_column);
    if engine != "MergeTree" && !(engine.ends_with("MergeTree") && keeps_heights_apart) {
        return refuse(&format!(
            "its engine is {engine}. Use MergeTree, or another of that family with `{height_column}` in its ORDER BY"
        ));
    }
    for (view, query) in dependent_views(server, table).await? {
        let mut words = query.split(|c: char| !c.is_alphanumeric() && c != '_');
        match sign_column(&described) {
            Some(sign) if words.any(|word| word == sign) => {}
            Some(sign) => {
                return refuse(&format!(
                    "the materialized view `{view}` ignores `{sign}`, so it would count cancelled rows twice. Weight \
                     its sums by `{sign}`"
                ));
            }
            None => {
                return refuse(&format!(
                    "the materialized view `{view}` would keep what deleted rows gave it. Use a CollapsingMergeTree, and \
                     weight the view by its sign"
                ));
            }
        }
    }
    Ok(())
}
