//! A pipeline's files, as any other program would read them.

use crate::{
    config::{LATEST, Layout, SUM},
    process::PIPELINE,
    tripwire::CrashPoints,
    truth::Row,
};
use counterfoil_core::Checkpoint;
use counterfoil_sinks::{TableSink, Tables, parquet::Parquet, sqlite::Sqlite};
use parquet::{file::reader::SerializedFileReader, record::RowAccessor};
use rusqlite::Connection;
use std::{
    error::Error,
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
};

/// A row's height, index, contract and value.
type Cells = (u32, u32, Arc<str>, Arc<str>);

pub enum Store {
    Sqlite(PathBuf, Connection),
    Parquet(PathBuf),
}

impl Store {
    pub fn sqlite(path: PathBuf) -> Self {
        let database = Connection::open(&path).expect("a database");
        Self::Sqlite(path, database)
    }

    pub fn sink(&self, tables: Tables) -> Box<dyn TableSink> {
        match self {
            Self::Sqlite(path, _) => Box::new(Sqlite::new(path, tables)),
            Self::Parquet(folder) => Box::new(Parquet::new(folder, tables)),
        }
    }

    pub fn crash_points(&self, layout: &Layout) -> CrashPoints {
        let tables = layout.tables.iter().map(|table| table.name);
        match self {
            Self::Sqlite(path, _) => {
                let changes = tables
                    .chain([SUM, LATEST])
                    .flat_map(|table| ["INSERT", "DELETE"].map(|change| format!("{change} ON {table}")));
                CrashPoints::Changes(
                    path.clone(),
                    changes.chain(["UPDATE ON _counterfoil_checkpoints".into()]).collect(),
                )
            }
            Self::Parquet(folder) => CrashPoints::Folders(tables.map(|table| folder.join(table)).collect()),
        }
    }

    pub fn query<T: for<'a> TryFrom<&'a rusqlite::Row<'a>, Error = rusqlite::Error>>(
        &self,
        sql: &str,
    ) -> Result<Vec<T>, String> {
        let Self::Sqlite(_, database) = self else { return Err(format!("{sql}: this is no database")) };
        let rows = || {
            database
                .prepare_cached(sql)?
                .query_map([], |row| row.try_into())?
                .collect::<rusqlite::Result<_>>()
        };
        rows().map_err(|error| format!("{sql}: {error}"))
    }

    pub fn checkpoint(&self) -> Result<Checkpoint, String> {
        let state = match self {
            Self::Sqlite(..) => {
                self.query("SELECT state FROM _counterfoil_checkpoints")?.pop().map(|(state,)| state)
            }
            Self::Parquet(folder) => {
                fs::read_to_string(folder.join(format!("_counterfoil_{PIPELINE}.json"))).ok()
            }
        };
        Checkpoint::from_json(&state.ok_or("no checkpoint")?).map_err(|error| error.to_string())
    }

    /// The rows of `name`, which has the columns of the layout's `table`, in chain order.
    pub fn rows(&self, layout: &Layout, table: usize, name: &str) -> Result<Vec<Row>, String> {
        let ([height, index, contract], value) = (layout.columns, layout.tables[table].value_column);
        let columns = [height, index, contract, value];
        let mut cells = match self {
            Self::Sqlite(..) => self.query(&format!("SELECT {} FROM {name}", columns.join(", ")))?,
            Self::Parquet(folder) => {
                parquet_cells(&folder.join(name), columns).map_err(|error| format!("{name}: {error}"))?
            }
        };
        cells.sort();
        let row = |(height, index, contract, value): Cells| Row {
            table,
            height: height.into(),
            index: index.into(),
            contract,
            value,
        };
        Ok(cells.into_iter().map(row).collect())
    }
}

fn parquet_cells(folder: &Path, columns: [&str; 4]) -> Result<Vec<Cells>, Box<dyn Error>> {
    let mut cells = Vec::new();
    for file in fs::read_dir(folder)? {
        for row in SerializedFileReader::new(File::open(file?.path())?)? {
            let row = row?;
            let place =
                |column| row.get_column_iter().position(|(name, _)| name == column).unwrap_or(usize::MAX);
            let [height, index, contract, value] = columns.map(place);
            let text = |place| row.get_string(place).map(|text| text.as_str().into());
            cells.push((
                row.get_long(height)? as u32,
                row.get_long(index)? as u32,
                text(contract)?,
                text(value)?,
            ));
        }
    }
    Ok(cells)
}
