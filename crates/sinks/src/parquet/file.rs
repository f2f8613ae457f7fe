//! One Parquet file.

use crate::shared::Positioned;
use arrow_array::{
    Array, ArrayRef, Int64Array, RecordBatch, RecordBatchReader, TimestampMillisecondArray, UInt64Array,
    builder::LargeStringBuilder,
    cast::AsArray,
    types::{Int64Type, TimestampMillisecondType, UInt64Type},
};
use arrow_schema::{DataType, SchemaRef};
use counterfoil_core::table::{Chunk, ColumnType, Schema, TextRows, Value};
use parquet::{
    arrow::{
        ArrowWriter, ProjectionMask, arrow_reader::ParquetRecordBatchReaderBuilder,
        arrow_writer::ArrowWriterOptions,
    },
    basic::{Compression, ZstdLevel},
    file::properties::WriterProperties,
};
use std::{fs::File, io, ops::RangeInclusive, path::Path, sync::Arc};

/// A column stops trying a dictionary at this size. Hashes never repeat, and a larger one only costs time.
const DICTIONARY_BYTES: usize = 64 << 10;

fn writer(schema: SchemaRef, out: &mut File) -> io::Result<ArrowWriter<&mut File>> {
    let properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_dictionary_page_size_limit(DICTIONARY_BYTES);
    // Without Arrow's own metadata, every reader sees plain strings.
    let options =
        ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
    Ok(ArrowWriter::try_new_with_options(out, schema, options)?)
}

/// Writes `chunks`, which are all of one table and not none.
pub(super) fn write(chunks: &[&Chunk], out: &mut File) -> io::Result<()> {
    let batches: Vec<_> = chunks.iter().map(|chunk| to_batch(chunk)).collect::<io::Result<_>>()?;
    let mut writer = writer(batches[0].schema(), out)?;
    batches.iter().try_for_each(|batch| writer.write(batch))?;
    Ok(writer.close().map(drop)?)
}

/// Integers above 64 bits become decimal text: Parquet's decimals stop short of 256 bits in most readers.
fn to_batch(chunk: &Chunk) -> io::Result<RecordBatch> {
    let columns =
        chunk.schema.columns.iter().zip(&chunk.arrays).zip(chunk.views()).map(|((column, array), view)| {
            let wide = (0..chunk.row_count())
                .map(|row| if let Value::Wide(value) = view.get(row) { Some(value) } else { None });
            let array: ArrayRef = match column.ty {
                ColumnType::Time => {
                    let seconds: &Int64Array = array.as_primitive();
                    let times: TimestampMillisecondArray = seconds.unary(|seconds| seconds * 1000);
                    Arc::new(times.with_timezone("UTC"))
                }
                ColumnType::Uint(64) => {
                    Arc::new(wide.map(|value| Some(value?.bits.to::<u64>())).collect::<UInt64Array>())
                }
                ty if ty.is_wide() => {
                    let (mut texts, mut decimal) = (LargeStringBuilder::new(), String::new());
                    for value in wide {
                        decimal.clear();
                        texts.append_option(
                            value.map(|value| value.write_decimal(&mut decimal)).map(|()| &decimal),
                        );
                    }
                    Arc::new(texts.finish())
                }
                _ => array.clone(),
            };
            (&column.name, array, column.nullable)
        });
    RecordBatch::try_from_iter_with_nullable(columns).map_err(io::Error::other)
}

fn integers<'a>(batch: &'a RecordBatch, column: &str) -> io::Result<&'a [i64]> {
    let array: Option<&Int64Array> = batch.column_by_name(column).and_then(|array| array.as_primitive_opt());
    Ok(array.ok_or_else(|| io::Error::other(format!("it has no integer column `{column}`")))?.values())
}

/// Writes the rows of the file at `path` that lie below `first_height`.
pub(super) fn copy_below(
    path: &Path,
    rows: &Positioned<'_>,
    first_height: u64,
    out: &mut File,
) -> io::Result<()> {
    let reader = ParquetRecordBatchReaderBuilder::try_new(File::open(path)?)?.build()?;
    let mut writer = writer(reader.schema(), out)?;
    for batch in reader {
        let batch = batch.map_err(io::Error::other)?;
        let kept =
            integers(&batch, rows.height_column)?.partition_point(|&height| (height as u64) < first_height);
        writer.write(&batch.slice(0, kept))?;
    }
    Ok(writer.close().map(drop)?)
}

/// The count of the file's rows at `wanted` heights, and the height and index of the last.
pub(super) fn tally(
    path: &Path,
    rows: &Positioned<'_>,
    wanted: &RangeInclusive<u64>,
) -> io::Result<Option<(u64, u64, u64)>> {
    let reader = ParquetRecordBatchReaderBuilder::try_new(File::open(path)?)?;
    let positions = ProjectionMask::columns(reader.parquet_schema(), [rows.height_column, rows.index_column]);
    let mut tally = None;
    for batch in reader.with_projection(positions).build()? {
        let batch = batch.map_err(io::Error::other)?;
        let (heights, indexes) =
            (integers(&batch, rows.height_column)?, integers(&batch, rows.index_column)?);
        let kept = heights.partition_point(|&at| (at as u64) < *wanted.start())
            ..heights.partition_point(|&at| at as u64 <= *wanted.end());
        if let Some(last) = kept.clone().next_back() {
            let before = tally.map_or(0, |(count, _, _)| count);
            tally = Some((before + kept.len() as u64, heights[last] as u64, indexes[last] as u64));
        }
    }
    Ok(tally)
}

/// Gives `held` the file's rows at `heights`.
pub(super) fn read(
    path: &Path,
    schema: &Schema,
    heights: &RangeInclusive<u64>,
    held: &mut TextRows,
) -> io::Result<()> {
    for batch in ParquetRecordBatchReaderBuilder::try_new(File::open(path)?)?.build()? {
        let batch = batch.map_err(io::Error::other)?;
        let column = |name| {
            batch.column_by_name(name).ok_or_else(|| io::Error::other(format!("it has no column `{name}`")))
        };
        let arrays: Vec<_> =
            schema.columns.iter().map(|wanted| column(&wanted.name)).collect::<io::Result<_>>()?;
        let wanted = integers(&batch, &schema.columns[schema.key[0]].name)?
            .iter()
            .enumerate()
            .filter(|(_, height)| heights.contains(&(**height as u64)));
        for (row, array) in wanted.flat_map(|(row, _)| std::iter::repeat(row).zip(&arrays)) {
            match array.data_type() {
                _ if array.is_null(row) => held.text(None),
                DataType::Boolean => held.integer(u8::from(array.as_boolean().value(row))),
                DataType::Int64 => held.integer(array.as_primitive::<Int64Type>().value(row)),
                DataType::UInt64 => held.integer(array.as_primitive::<UInt64Type>().value(row)),
                DataType::Utf8 => held.text(Some(array.as_string::<i32>().value(row))),
                other => {
                    let times = array
                        .as_primitive_opt::<TimestampMillisecondType>()
                        .ok_or_else(|| io::Error::other(format!("it has a column of the type {other}")))?;
                    held.integer(times.value(row) / 1000);
                }
            }
        }
    }
    Ok(())
}
