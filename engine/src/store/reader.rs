//! Gives DataFusion's Parquet scans checked bytes, and footers that were parsed before.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::ParquetFileReaderFactory;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use futures::FutureExt;
use futures::future::BoxFuture;
use parquet::arrow::arrow_reader::ArrowReaderOptions;
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::errors::ParquetError;
use parquet::file::metadata::ParquetMetaData;

use super::file::StoredFile;
use super::sealed::{Sealed, into_parquet_error};

type Reading<'a, T> = BoxFuture<'a, Result<T, ParquetError>>;

#[derive(Debug, Default)]
pub(super) struct Readers(pub HashMap<object_store::path::Path, Arc<StoredFile>>);

impl ParquetFileReaderFactory for Readers {
    fn create_reader(
        &self,
        _: usize,
        file: PartitionedFile,
        _: Option<usize>,
        _: &ExecutionPlanMetricsSet,
    ) -> Result<Box<dyn AsyncFileReader + Send>> {
        let location = &file.object_meta.location;
        let file =
            self.0.get(location).ok_or_else(|| internal_datafusion_err!("{location} is not listed"))?;
        Ok(Box::new(Reader(Arc::clone(file))))
    }
}

struct Reader(Arc<StoredFile>);

impl Reader {
    fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(Sealed) -> crate::Result<T> + Send + 'static,
    ) -> Reading<'static, T> {
        let file = Arc::clone(&self.0);
        let reading = async move {
            let read = SpawnedTask::spawn_blocking(move || read(file.open()?)).await;
            read.map_err(|error| ParquetError::External(Box::new(error)))?.map_err(into_parquet_error)
        };
        reading.boxed()
    }
}

impl AsyncFileReader for Reader {
    fn get_bytes(&mut self, range: Range<u64>) -> Reading<'_, Bytes> {
        self.read(|file| file.read(range))
    }

    fn get_byte_ranges(&mut self, ranges: Vec<Range<u64>>) -> Reading<'_, Vec<Bytes>> {
        self.read(move |file| file.read_all(&ranges))
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> Reading<'a, Arc<ParquetMetaData>> {
        match self.0.listing.cache.0.footer.get() {
            Some(footer) => std::future::ready(Ok(Arc::clone(footer.metadata.metadata()))).boxed(),
            None => self.read(|file| Ok(Arc::clone(file.footer.metadata.metadata()))),
        }
    }
}
