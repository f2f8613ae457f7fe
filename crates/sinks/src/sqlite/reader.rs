//! Readers' queries, on connections that cannot write.

use super::{connect, tables};
use crate::{
    pool::Pool,
    shared::{CHECKPOINTS, quoted},
    sql::{Dialect, too_slow, unreadable},
};
use counterfoil_core::{
    Result, async_trait,
    table::{Select, Selected, TableReader},
};
use rusqlite::{Connection, ErrorCode, OpenFlags, params_from_iter};
use std::{path::PathBuf, time::Instant};

pub(crate) struct Reader {
    path: PathBuf,
    pool: Pool<Connection>,
}

impl Reader {
    pub fn new(path: PathBuf) -> Self {
        Self { path, pool: Pool::new() }
    }
}

fn query(connection: &mut Connection, select: &Select) -> rusqlite::Result<Selected> {
    let began_at = Instant::now();
    connection.progress_handler(10_000, Some(move || began_at.elapsed() > Select::TIME_LIMIT))?;
    // The checkpoint's statement is left running, so that the rows are read from the same moment.
    let mut checkpoint =
        connection.prepare_cached(&format!("SELECT receipt FROM {CHECKPOINTS} WHERE pipeline = ?"))?;
    let mut checkpoint = checkpoint.query([&select.pipeline])?;
    let receipt = checkpoint.next()?.ok_or(rusqlite::Error::QueryReturnedNoRows)?.get(0)?;
    let (sql, parameters) = Dialect::Sqlite.query(select, &quoted(&select.schema.name));
    let parameters = params_from_iter(parameters.iter().map(|(ty, text)| tables::stored_form(*ty, text)));
    let rows = tables::read(
        connection.prepare_cached(&sql)?.query(parameters)?,
        &select.schema,
        Select::MOST_BYTES,
    )?;
    Ok(Selected { is_cut: rows.size_bytes() >= Select::MOST_BYTES, rows: rows.finish(), receipt })
}

#[async_trait]
impl TableReader for Reader {
    async fn select(&self, select: Select) -> Result<Selected> {
        let ((_turn, idle), path) = (self.pool.take().await?, self.path.clone());
        let work = move || {
            let mut connection = idle.map_or_else(|| connect(&path, OpenFlags::SQLITE_OPEN_READ_ONLY), Ok)?;
            query(&mut connection, &select).map(|selected| (connection, selected))
        };
        match tokio::task::spawn_blocking(work).await.map_err(|_| unreadable())? {
            Ok((connection, selected)) => {
                self.pool.give_back(connection);
                Ok(selected)
            }
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::OperationInterrupted) => {
                Err(too_slow())
            }
            Err(_) => Err(unreadable()),
        }
    }
}
