//! The user's own code with ClickHouse's client.

use super::{Rollback, Session, Writer, ledger, server::is_transient, undo};
use crate::shared::declared;
use clickhouse::Client;
use counterfoil_core::{
    BoxError, Checkpoint, Error, Events, Located, OwnedTable, Result, async_trait,
    table::{Reject, Schema},
};
use std::{pin::Pin, sync::Arc};

/// What a handler returns: `Box::pin(async move { … })`.
pub type HandlerFuture<'a> = Pin<Box<dyn Future<Output = Result<(), BoxError>> + Send + 'a>>;

type Handle<T> = Box<dyn for<'a> FnMut(&'a Client, &'a [T]) -> HandlerFuture<'a> + Send>;
type Hook = Box<dyn for<'a> FnMut(&'a Rollback) -> HandlerFuture<'a> + Send>;

/// Your own code for events of type `T`. The receipt is stored after it returns, and whatever it wrote
/// past the receipt is removed on a fork and at every start.
pub struct Handler<T> {
    handle: Handle<T>,
    setup: Vec<String>,
    /// Each table with its height column.
    declared: Vec<(String, String)>,
    on_rollback: Option<Hook>,
}

impl<T> Handler<T> {
    /// `handle` gets the events of whole blocks, in chain order, and must finish its inserts before it
    /// returns. Its client does not deduplicate, and cannot insert into a declared table once a newer
    /// writer has started. If it fails, the pipeline stops.
    pub fn new(
        handle: impl for<'a> FnMut(&'a Client, &'a [T]) -> HandlerFuture<'a> + Send + 'static,
    ) -> Self {
        Self { handle: Box::new(handle), setup: Vec::new(), declared: Vec::new(), on_rollback: None }
    }

    /// One statement to run at every start, such as `CREATE TABLE IF NOT EXISTS`.
    pub fn setup(mut self, statement: &str) -> Self {
        self.setup.push(statement.to_owned());
        self
    }

    /// Makes `table` the pipeline's own, and has its rows past the receipt removed, going by
    /// `height_column`. A table where that cannot be done is refused at the start.
    pub fn declare(mut self, table: &str, height_column: &str) -> Self {
        self.declared.push((table.to_owned(), height_column.to_owned()));
        self
    }

    /// Undoes anything else, on a fork and at every start. It must be safe to repeat.
    pub fn on_rollback(
        mut self,
        hook: impl for<'a> FnMut(&'a Rollback) -> HandlerFuture<'a> + Send + 'static,
    ) -> Self {
        self.on_rollback = Some(Box::new(hook));
        self
    }
}

/// An outage or a newer writer is no fault of the handler's, and is dealt with as usual.
fn handler_error(session: &Session, error: BoxError) -> Error {
    let error = match error.downcast::<Error>() {
        Ok(ours) => return *ours,
        Err(error) => error,
    };
    match error.downcast_ref::<clickhouse::error::Error>() {
        Some(cause) if is_transient(cause) || super::fence::fenced_pipeline(&cause.to_string()).is_some() => {
            session.server.error(cause)
        }
        _ => Error::Handler(error),
    }
}

#[async_trait]
impl<T: Located> Writer for Handler<T> {
    type Batch = Events<T>;

    fn tables(&self) -> Vec<(OwnedTable, Option<Arc<Schema>>)> {
        self.declared.iter().map(|(table, _)| (declared(table), None)).collect()
    }

    async fn prepare(&mut self, session: &Session) -> Result<()> {
        for statement in &self.setup {
            let done = session.user_client().query_raw(statement).execute().await;
            done.map_err(|error| handler_error(session, error.into()))?;
        }
        for (table, height_column) in &self.declared {
            undo::check(&session.server, table, height_column).await?;
        }
        Ok(())
    }

    async fn write(&mut self, session: &Session, batch: Events<T>, checkpoint: &Checkpoint) -> Result<()> {
        if !batch.events.is_empty() {
            (self.handle)(&session.user_client(), &batch.events)
                .await
                .map_err(|error| handler_error(session, error))?;
        }
        ledger::insert(session, checkpoint, Reject::chunk(&session.fence.pipeline, &batch.rejects).as_slice())
            .await
    }

    async fn undo(&mut self, rollback: &Rollback) -> Result<()> {
        for (table, height_column) in &self.declared {
            rollback.remove_rows_above(table, height_column).await?;
        }
        let Some(hook) = &mut self.on_rollback else { return Ok(()) };
        hook(rollback).await.map_err(|error| handler_error(&rollback.session, error))
    }
}
